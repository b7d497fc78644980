"""A service's answers are batch prediction's, to the bit."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from msgspec import UNSET
from msgspec.structs import replace

import hedgerow as hr
from hedgerow.protocols.scoring.linked import without_dealer
from hedgerow.runtime.simulation import Simulation
from hedgerow.runtime.vertical_model import VerticalModel
from tests.deployment.consortium import hedgerow
from tests.reasons.lending import GROUPS, customers
from tests.serving.lending import in_batch, partners, records, requests, trained

SLOW = [
    ("two-party", "binary", 2, "trees"),
    ("two-party", "binary", 2, "linear"),
    ("sealed", "amount", 3, "linear"),
    ("sealed", "classes", 3, "trees"),
    ("sealed", "binary", 2, "forest"),
    ("buckets", "classes", 3, "trees"),
]


@pytest.mark.parametrize(
    "case", [("buckets",), *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW)], ids=str
)
def test_scores_and_reasons_alone_together_and_from_many_threads(case):
    model, by_site = trained(*case)
    rows, study = requests(by_site)[:60], hr.Study(id="id", reasons=GROUPS)
    expected = in_batch(model, by_site, 3, study=study)[:60]
    assert {row["source"] for row in expected} == {"joint", "own"}
    with hr.serve(model, partners(by_site), reasons=3, study=study) as service:
        assert service.score(rows) == expected
        with ThreadPoolExecutor(6) as pool:
            answers = list(pool.map(lambda at: service.score([rows[at]], 3 * (at % 2)), range(18)))
    for at, (answer,) in enumerate(answers):
        assert answer.items() <= expected[at].items() and ("reason_1" in answer) == at % 2


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["buckets", "sealed"])
def test_a_request_of_the_most_rows_goes_in_pieces(protocol, monkeypatch):
    monkeypatch.setattr("hedgerow.protocols.scoring.sealed._BATCH_WORDS", 20_000)
    monkeypatch.setattr("hedgerow.protocols.scoring.online_circuits._BATCH_WORDS", 20_000)
    model, by_site = trained(protocol, "classes", 3, "trees")
    with hr.serve(model, partners(by_site)) as service:
        assert service.score(requests(by_site) * 2) == in_batch(model, by_site) * 2


@pytest.mark.slow
@pytest.mark.parametrize(("case", "reasons"), [(SLOW[2], 2), (SLOW[3], None)], ids=str)
def test_a_sealed_models_batch_is_the_same_with_no_dealer(case, reasons, monkeypatch):
    expected, run = in_batch(*trained(*case), reasons), Simulation.run
    monkeypatch.setattr(Simulation, "run", lambda s, job, **k: run(s, without_dealer(job), **k))
    monkeypatch.setattr("hedgerow.protocols.scoring.joint.match_rows", None)  # the dealer's part
    assert in_batch(*trained(*case), reasons) == expected


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["buckets", "sealed"])
def test_a_partner_with_no_split(protocol):
    frame = customers(300)
    by_site = {"bank": frame[["id", "income", "region"]].assign(y=frame.income > 0)}
    by_site |= {"telco": frame[["id", "calls"]], "shop": frame[["id", "basket"]]}
    options = {"epsilon": 1} if protocol == "buckets" else {}
    estimator = hr.BoostingClassifier(2, max_depth=1, protocol=protocol, **options)
    model = estimator.fit(hr.simulate(by_site, id="id"), "y").model_
    assert {tree[0] for tree in model.overview.outline.trees} == {0}
    with hr.serve(model, partners(by_site)) as service:
        assert service.score(requests(by_site)) == in_batch(model, by_site)


def test_a_repeated_or_blank_id_affects_itself_alone_and_an_old_model_gives_no_score():
    model, by_site = trained("buckets")
    telco, rows = by_site["telco"], requests(by_site)[1:4]
    expected = in_batch(model, by_site)[1:4]
    twice = {"telco": pd.concat([telco, telco[telco.id == 2]])}
    with hr.serve(model, twice) as service, pytest.warns(match="'telco' has the id of row 2 more"):
        answers = service.score([*rows, rows[0] | {"id": None}, rows[0] | {"id": " 1.0"}])
    assert [answer["source"] for answer in answers] == ["joint", "own", "joint", "own", "joint"]
    assert answers[:3] == in_batch(model, by_site | twice)[1:4] and answers[2] == expected[2]
    parts = {site: replace(part, own=UNSET) for site, part in model.parts.items()}
    with hr.serve(VerticalModel(model.overview, parts), twice) as service, pytest.warns():
        assert set(service.score([rows[1]])[0].values()) == {"2", None}


@pytest.mark.parametrize("estimator", [hr.BoostingClassifier(5), hr.LogisticRegression()], ids=str)
def test_values_are_read_as_predict_reads_a_file(estimator, tmp_path):
    random, n = np.random.default_rng(0), 600
    frame = pd.DataFrame(
        {"sum": random.normal(1000, 400, n), "code": random.choice(["07", "x"], n)}
    )
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 99, n), "D")
    frame["flag"] = random.random(n) < 0.5
    risk = frame["sum"] / 400 + (frame.code == "x") + frame.flag + frame.day.dt.month
    estimator.fit(frame.assign(y=risk > 5.5), "y").save(tmp_path / "model.json")
    rows = [
        {"sum": "1,200.5", "code": " X ", "day": "2024-03-01", "flag": "TRUE"},
        {"sum": "NA", "code": 7, "day": "2024-01-02 10:30", "flag": False},
        {"sum": 812.25, "code": "NULL", "day": None, "flag": "-"},
        {"sum": "", "code": "07", "day": "", "flag": True},
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "rows.csv", index=False)
    files = [tmp_path / name for name in ("model.json", "rows.csv", "out.parquet")]
    assert not hedgerow("predict", *files[:2], "--out", files[2], "--reasons", 2).failed
    expected = records(pd.read_parquet(files[2]))
    with hr.serve(files[0], reasons=2) as service:
        assert service.score(rows) == expected == [service.score([row])[0] for row in rows]
        with pytest.warns(UserWarning, match="'code' has .* values that the model does not know"):
            service.score([rows[0] | {"code": "y"}])
        for bad, complaint in [
            ([rows[0] | {"sum": "lots"}], "'sum' holds text"),
            ([{"code": "x"}], "no column 'sum'"),
            ([rows[0], {"code": "x"}], "Rows 1 and 2 differ"),
            ([], "1 to 1,000 rows"),
        ]:
            with pytest.raises(hr.DataError, match=complaint):
                service.score(bad)


@pytest.mark.slow
def test_a_study_spells_ids_and_derives_columns():
    model, by_site = trained("buckets")
    telco = by_site["telco"].assign(id=[f"+44 20 7946 {n:04}" for n in by_site["telco"].id])
    ids = {"id": {"kind": "phone", "region": "GB"}}
    study = hr.Study(id="id", ids=ids, derive={"income": "twice / 2"})
    row = requests(by_site)[1]
    with hr.serve(model, telco, study=study) as service:
        asked = {"id": "(020) 7946-0001", "twice": 2 * row["income"], "region": row["region"]}
        assert service.score([asked]) == [in_batch(model, by_site)[1] | {"id": asked["id"]}]
