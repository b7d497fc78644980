"""HTTP on the loopback: the interface, and its guards."""

import ssl

import pytest

import hedgerow as hr
from hedgerow.runtime.identity import TLS_NAME, generate
from tests.deployment.consortium import hedgerow
from tests.serving.lending import RULES, call, in_batch, partners, requests, trained

TOKEN = "0123456789abcdef"


@pytest.fixture(scope="module")
def served():
    model, by_site = trained("buckets")
    policy = hr.Policy(**RULES)
    with hr.serve(model, partners(by_site), http="127.0.0.1:0", policy=policy) as service:
        yield service.url, requests(by_site)


def test_the_interface(served):
    url, rows = served
    assert call(url, "/health") == (200, {"status": "ok"})
    expected = in_batch(*trained("buckets"))
    assert call(url, "/score", {"rows": rows[:2]}) == (200, {"predictions": expected[:2]})
    assert call(url, "/score", {"rows": rows[9:]}) == (200, {"predictions": expected[9:]})
    operation = call(url, "/openapi.json")[1]["paths"]["/score"]["post"]
    asked = operation["requestBody"]["content"]["application/json"]["schema"]
    assert list(asked["properties"]["rows"]["items"]["properties"]) == list(rows[0])


def test_bad_requests_get_a_documented_status_and_a_reason(served):
    url, rows = served
    good = {"rows": [rows[3]]}
    documented = call(url, "/openapi.json")[1]["paths"]["/score"]["post"]["responses"]
    for status, body, headers in [
        (400, b"{", {}),
        (400, b'{"rows": [{"id": "\xff"}]}', {}),
        (400, {"rows": [{"id": [1]}]}, {}),
        (400, good | {"reason": 1}, {}),
        (403, good, {"Host": "rebound.example"}),
        (403, good, {"Host": "127.0.0.1.example:80"}),
        (403, good, {"Origin": "https://page.example"}),
        (413, {"rows": [rows[3]] * 1001}, {}),
        (413, b"", {"Content-Length": "5000000"}),
        (415, good, {"Content-Type": "text/plain"}),
        (415, good, {"Content-Encoding": "gzip"}),
        (422, {"rows": []}, {}),
        (422, {"rows": [{}]}, {}),
        (422, {"rows": [rows[3] | {"id": 1e17}]}, {}),
        (422, {"rows": [rows[3] | {"id": "x" * 1001}]}, {}),
        (422, {"rows": [rows[3] | {"income": 10**400}]}, {}),
        (422, good | {"reasons": 2}, {}),
        (429, {"rows": [rows[3]] * 6}, {}),
    ]:
        got, answer = call(url, "/score", body, headers)
        assert (got, list(answer)) == (status, ["error"]) and str(status) in documented, body
    assert call(url, "/score")[0] == 405 and call(url, "/")[0] == 404
    assert call(url, "/score", good, {"Host": "localhost"})[0] == 200


def test_a_token_and_tls(tmp_path):
    model, by_site = trained("buckets")
    key, certificate = generate("bank", tmp_path)
    trust = ssl.create_default_context(cafile=certificate)
    options = {"token": TOKEN, "tls_certificate": certificate, "tls_key": key}
    with hr.serve(model.parts["bank"].own, http="127.0.0.1:0", **options) as service:

        def status(path, token):
            body = {"rows": requests(by_site)[:1]} if path == "/score" else None
            headers = {"Authorization": token, "Host": "bank.example"}
            return call(service.url, path, body, headers, (trust, TLS_NAME))[0]

        assert status("/score", f"Bearer {TOKEN}") == status("/health", "") == 200
        for wrong in ("", TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN}0", "Bearer \xe9"):
            assert status("/score", wrong) == status("/openapi.json", wrong) == 401


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--http", "0.0.0.0:0"], "needs a token and TLS"),
        (["--http", "0.0.0.0:0", "--token-file", "token"], "needs a token and TLS"),
        (["--http", "[::]:0", "--tls-certificate", "token"], "needs a token and TLS"),
        (["--http", "127.0.0.1:0", "--token-file", "short"], "16 or more"),
        (["--http", "127.0.0.1:0", "--tls-certificate", "token"], "Cannot use the TLS"),
        (["--http", "127.0.0.1:0", "--horizon", "1"], "Cox"),
        (["--http", "127.0.0.1:0", "--listen", "127.0.0.1:0"], "only with a vertical model"),
        ([], "Give --http"),
    ],
)
def test_unsafe_or_idle_options_are_refused_before_listening(
    options, complaint, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hedgerow.cli.serve.log_progress", lambda: None)
    monkeypatch.setattr("socket.create_server", None)
    (tmp_path / "token").write_text(TOKEN + "\n")
    (tmp_path / "short").write_text("\n")
    trained("buckets")[0].parts["bank"].own.save("model.json")
    outcome = hedgerow("serve", "model.json", *options)
    assert outcome.failed and complaint in outcome.err
