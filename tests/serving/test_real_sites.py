"""A sealed model in service among real processes: with no third party, and through one."""

import json
from contextlib import suppress

import pandas as pd
import pytest

import hedgerow as hr
from tests.deployment.consortium import Consortium, eventually, hedgerow, reserve_port
from tests.serving.lending import call, in_batch, records, requests, trained

pytestmark = pytest.mark.slow
POLICY = """actions = ["train", "predict", "serve"]
allow_few_trees = true
allow_few_columns = true
allow_reasons = true
"""


@pytest.fixture
def lenders(tmp_path):
    """The telco dials the hub, which coordinated training, and also the bank for scoring."""
    model, by_site = trained("sealed", "binary", 2, "trees")
    with Consortium(tmp_path, ["bank", "telco"]) as lenders:
        model.save(tmp_path / "model")
        lenders.part = f"part-{model.overview.outline.name}.json"
        for site, part in model.parts.items():
            (tmp_path / f"{site}.models").mkdir()
            part.save(tmp_path / f"{site}.models" / lenders.part)
        by_site["bank"].to_csv(lenders.files["bank"], index=False)
        by_site["telco"][:50].to_csv(lenders.files["telco"], index=False)
        by_site["telco"].to_parquet(tmp_path / "today.parquet")
        (tmp_path / "policy.toml").write_text(POLICY)
        lenders.direct = lenders.write_roster("direct.toml", reserve_port(lenders))
        lenders.direct.write_text(lenders.direct.read_text().replace("hub.crt", "bank.crt"))
        lenders.start = lambda: lenders.start_process(
            "telco", "--id", "id", "--policy", tmp_path / "policy.toml",
            "--scoring-table", tmp_path / "today.parquet", "--scoring-federation", lenders.direct,
        )  # fmt: skip
        yield lenders, model, by_site


def test_the_label_holder_serves_alone_and_rides_out_a_restart(lenders):
    lenders, model, by_site = lenders
    rows, expected = requests(by_site), in_batch(model, by_site)
    as_bank = ["--federation", lenders.direct, "--key", lenders.key("bank")]
    part, address = (
        lenders.folder / "bank.models" / lenders.part,
        f"127.0.0.1:{reserve_port(lenders)}",
    )
    bank = lenders.python("-m", "hedgerow", "serve", part, *as_bank, "--http", address)
    telco = lenders.start()

    def health():
        with suppress(OSError):
            return call(f"//{address}", "/health")[0]

    def score(*places):
        return call(f"//{address}", "/score", {"rows": [rows[place] for place in places]})

    eventually(lambda: health() == 200)
    assert score(0, 1, 1, 1) == (200, {"predictions": [expected[0], *[expected[1]] * 3]})
    eventually(lambda: "scored" in lenders.events("telco"))
    telco.kill()
    telco.wait()
    status, answer = score(0, 2)
    assert (status, health()) == (503, 503) and "'telco'" in answer["error"]
    lenders.start()
    eventually(lambda: health() == 200)
    assert score(1, 1, 1)[0] == 429  # the first three outlasted the kill
    assert score(2) == (200, {"predictions": expected[2:3]})
    bank.terminate()
    assert bank.wait() == 0

    counts = [r["details"] for r in lenders.records("telco") if r["event"] == "scored"]
    assert [sum(own.get(key, 0) for own in counts) for key in ("rows", "refused")] == [4, 1]
    out = lenders.folder / "out.parquet"
    files = [lenders.folder / "model", lenders.files["bank"]]
    assert not hedgerow("predict", *files, *as_bank, "--out", out).failed
    assert records(pd.read_parquet(out)) == expected
    logs = lenders.log("bank"), lenders.log("telco")
    assert "The logs agree." in hedgerow("verify-log", *logs, "--federation", lenders.direct).out
    assert "income" not in json.dumps(lenders.records("telco"))

    # The scoring roster is for nothing else, and nobody there can deal.
    assert (
        '"train"'
        in hedgerow(
            "train", files[1], *as_bank, "--id", "id", "--label", "y", "--out", out.with_name("m")
        ).err
    )
    with pytest.raises(hr.SettingError, match="need a third party"):
        hr.serve(model, federation=lenders.direct, key=lenders.key("bank"), reasons=2)


def test_through_a_third_party_with_reasons(lenders):
    lenders, model, by_site = lenders
    lenders.start()
    lenders.python(
        "-m", "hedgerow", "serve", lenders.folder / "model", *lenders.as_hub, "--reasons", 2
    )
    part = lenders.folder / "bank.models" / lenders.part
    with hr.serve(part, federation=lenders.roster, key=lenders.key("bank"), reasons=2) as service:
        assert service.score(requests(by_site)[:9]) == in_batch(model, by_site, 2)[:9]
    eventually(lambda: "finished" in lenders.events("hub"))
    logs = map(lenders.log, ["hub", "bank", "telco"])
    assert "The logs agree." in hedgerow("verify-log", *logs, "--federation", lenders.roster).out
