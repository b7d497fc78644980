"""A partner's consent, its caps, and its table's file."""

import threading

import pytest

import hedgerow as hr
from hedgerow.runtime import sources
from hedgerow.runtime.serving import partner
from tests.deployment.consortium import eventually
from tests.serving.lending import RULES, in_batch, partners, requests, trained


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(sources, "_REST_SECONDS", 0.02)
    monkeypatch.setattr(partner, "_WATCH_SECONDS", 0.01)
    monkeypatch.setattr("hedgerow.runtime.serving.holder._HEARTBEAT_SECONDS", 0.01)


def start(reasons=0, **rules):
    model, by_site = trained("buckets")
    policy = hr.Policy(**RULES | rules)
    return hr.serve(model, partners(by_site), policy=policy, reasons=reasons), requests(by_site)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"actions": ("train", "predict")}, 'adding "serve" to actions'),
        ({"reasons": 2}, "allow_reasons = true"),
        ({"allow_few_trees": False}, "allow_few_trees = true"),
        ({"forbidden_columns": ("calls",)}, "forbidden_columns"),
    ],
)
def test_a_refusal_stops_the_service_at_its_start(options, remedy):
    with pytest.raises(hr.PolicyError, match=remedy):
        start(**options)


def test_every_row_counts_and_a_refused_request_costs_nobodys_scores():
    service, rows = start(2, allow_reasons=True)
    with service:
        with pytest.raises(hr.PolicyError, match=r"'telco'.*max_scores_per_person") as first:
            service.score([rows[2], *[rows[1]] * 6], 0)
        service.score([rows[1]] * 2, 2)  # reasons count twice
        service.score([rows[1], rows[0]], 0)  # the partner lacks the second
        for n_rows in (1, 6):
            with pytest.raises(hr.PolicyError) as later:
                service.score([rows[1]] * n_rows, 0)
            assert str(later.value) == str(first.value)  # so it does not give the count
        assert len(service.score([rows[2]] * 5, 0)) == 5


def test_the_cap_on_rows_also_bounds_asking_whom_the_partner_has():
    service, rows = start(max_scored_rows=8)
    with service:
        assert service.score([rows[0]] * 2)[0]["source"] == "own"
        with pytest.raises(hr.PolicyError, match="max_scores_per_person"):
            service.score([rows[1]] * 6)
        for row in rows[:2]:  # which it lacks and has
            with pytest.raises(hr.PolicyError, match="max_scored_rows = 9"):
                service.score([row])


def test_ids_that_are_read_differently_stop_the_service_at_its_start(monkeypatch):
    model, by_site = trained("buckets")
    study = hr.Study(id="id", ids={"ID": "code"})
    with hr.serve(model, partners(by_site), study=study, policy=hr.Policy(**RULES)) as service:
        assert service.score([requests(by_site)[1] | {"id": "001"}])[0]["source"] == "joint"
    monkeypatch.setattr(hr.Study, "within", lambda *_: hr.Study(id="id"))  # the partner's
    with pytest.raises(hr.DataError, match="'telco' reads ids as plain text, and the label holder"):
        hr.serve(model, partners(by_site), study=study, policy=hr.Policy(**RULES))


def test_one_requests_refusal_is_not_anothers_in_the_same_batch():
    service, rows = start()
    with service:
        with service.holder._changed:  # so that they wait together
            futures = [service.submit(asked) for asked in ([rows[1]], [rows[2]] * 6, [rows[3]])]
        assert isinstance(futures[1].exception(60), hr.PolicyError)
        expected = in_batch(*trained("buckets"))
        assert [f.result(60)["predictions"][0] for f in futures[::2]] == expected[1:4:2]
        with pytest.raises(hr.SettingError, match="Start it with --reasons"):
            service.score([rows[1]], 2)


def test_a_silent_partner_gives_an_error_and_never_the_own_model(monkeypatch):
    model, by_site = trained("buckets")
    row, resumes, look_up = requests(by_site)[1], threading.Event(), partner.Partner._look_up
    slowly = lambda self, ask: (not ask.requests or resumes.wait(60)) and look_up(self, ask)  # noqa: E731
    monkeypatch.setattr(partner.Partner, "_look_up", slowly)
    with hr.serve(model, partners(by_site), timeout=0.05) as service:
        with pytest.raises(hr.UnavailableError, match=r"no answer within 0\.05 s"):
            service.score([row])
        eventually(lambda: service.health()["status"] == "unavailable")
        service.timeout = 60
        resumes.set()
        assert service.score([row])[0]["source"] == "joint"


@pytest.mark.slow
@pytest.mark.usefixtures("impatient")
def test_a_good_file_is_reloaded_and_a_bad_or_half_written_one_is_not(tmp_path):
    model, by_site = trained("buckets")
    file, telco, rows = (
        tmp_path / "telco.csv",
        by_site["telco"].sort_values("id"),
        requests(by_site),
    )
    text = telco.to_csv(index=False)
    file.write_text(text)

    def sources_of(*places):
        return [row["source"] for row in service.score([rows[place] for place in places])]

    with hr.serve(model, [file]) as service:
        for bad in [
            text[:-3],
            "".join(text.splitlines(keepends=True)[:100]),
            "".join(text.splitlines(keepends=True)[:-2]),
            "",
            telco.assign(calls=telco.calls * 1e6).to_csv(index=False),
            telco.drop(columns="spend").to_csv(index=False),
        ]:
            file.write_text(bad)
            eventually(lambda: "warnings" in service.health())
            assert service.score(rows[495:]) == in_batch(model, by_site)[495:]
            file.write_text(text)
            eventually(lambda: "warnings" not in service.health())
        telco.replace({"id": {1: 0}}).query("id != 7").to_csv(file, index=False)
        eventually(lambda: sources_of(0, 1, 499) == ["joint", "own", "joint"])
        telco[:100].to_csv(tmp_path / "new", index=False)
        (tmp_path / "new").replace(file)
        eventually(lambda: sources_of(0, 1, 499) == ["own", "joint", "own"])


@pytest.mark.usefixtures("impatient")
def test_a_job_says_that_it_used_the_last_good_table_and_rule_3_outlasts_a_reload(tmp_path):
    frame = trained("buckets")[1]["bank"].drop(columns="id")
    frame.to_csv(file := tmp_path / "a.csv", index=False)
    sites = hr.simulate([file], policy=hr.Policy(actions=("stats",), min_sites=1))
    sites.sites["a"].read.keeps_last = True
    before = hr.stats(sites)
    file.write_text(file.read_text()[:5000])
    with pytest.warns(UserWarning, match="'a' has used an earlier table"):
        assert hr.stats(sites).columns == before.columns
    frame[1:].to_csv(file, index=False)
    with pytest.raises(hr.PolicyError, match="nearly, but not quite"):
        hr.stats(sites)


@pytest.mark.slow
def test_a_models_test_reads_the_training_table_and_not_the_scoring_one():
    by_site = trained("buckets")[1]
    sites = hr.simulate(by_site | {"bank": by_site["bank"].eval("recent = id > 300")}, id="id")
    sites.sites["telco"].scoring = sources.LoadedTable(by_site["telco"].query("id < 99"), None)
    model = hr.BoostingClassifier(2, max_depth=1).fit(sites, "y", test="recent")
    assert model.test_metrics_["rows"] == by_site["telco"].id.between(301, 499).sum()
