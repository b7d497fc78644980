import numpy as np
import pytest
from msgspec.structs import replace
from sklearn.metrics import roc_auc_score

import hedgerow as hr
from hedgerow.data.read import read_table
from hedgerow.data.roles import Fold, Roles
from hedgerow.federation.floor import Floor
from hedgerow.models.losses import Logistic
from hedgerow.models.validation import auc_gain, validate
from hedgerow.protocols.scoring.held_out import BandedTest
from hedgerow.protocols.vertical.alignment import remember_rows
from hedgerow.protocols.vertical.job import VerticalJob
from hedgerow.runtime.storage import MemoryStorage
from tests.mpc.pair import run_pair, shared
from tests.screening.lenders import common, customers, own, revealed, sites, tables

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FRAME = customers(1000)
TEST = common(FRAME[FRAME.recent])
DATED = tables(FRAME, own=("income", "age", "bad", "recent"))
SMALL = {"max_depth": 2, "max_bins": 8}
slow = pytest.mark.slow


def three_sites():
    telco = DATED["telco"]
    return {
        "shop": telco[["id", "calls"]],
        "bank": DATED["bank"],
        "telco": telco.drop(columns="calls"),
    }


@pytest.mark.parametrize(
    ("model", "by_site"),
    [
        (hr.LogisticRegression(), three_sites()),
        pytest.param(hr.BoostingClassifier(4, **SMALL), three_sites(), marks=slow),
        pytest.param(hr.ForestClassifier(3, **SMALL, protocol="two-party"), DATED, marks=slow),
        pytest.param(
            hr.BoostingClassifier(4, **SMALL, protocol="buckets", epsilon=4),
            three_sites(),
            marks=slow,
        ),
    ],
)
def test_metrics_on_test_rows_are_those_of_the_opened_model(model, by_site):
    model.fit(hr.simulate(by_site, id="id"), "bad", test="recent")
    assert model.n_rows_ == len(common(FRAME)) - len(TEST)
    opened, found = model.open(), model.test_metrics_
    chances = opened.predict_proba(TEST)[:, 1]
    exact = validate(Logistic(), TEST.bad.to_numpy(float), np.log(chances / (1 - chances))[None])
    assert found["rows"] == len(TEST)
    assert found["auc"] == pytest.approx(roc_auc_score(TEST.bad, chances), abs=0.005)
    for name, within in {"ks": 0.03, "brier": 0.002, "calibration_intercept": 0.02}.items():
        assert found[name] == pytest.approx(exact.metrics()[name], abs=within)
    assert found["calibration_slope"] == pytest.approx(
        exact.metrics()["calibration_slope"], rel=0.05
    )


@slow
def test_test_rows_change_neither_model_nor_early_stopping():
    """Least squares, which repeats itself. Its label is an amount, so the test is of scores."""

    def fitted(shift):
        bank = DATED["bank"].assign(age=FRAME.age + FRAME.calls + shift * FRAME.recent)
        federation = hr.simulate(DATED | {"bank": bank}, id="id")
        return hr.LinearRegression().fit(federation, "age", test="recent", validation=0.2)

    plain, shifted = fitted(0), fitted(10)
    assert shifted.validation_metrics_ == pytest.approx(plain.validation_metrics_, rel=1e-4)
    assert shifted.open().coef_ == pytest.approx(plain.open().coef_, abs=1e-5)
    assert shifted.model_.parts["bank"].own == plain.model_.parts["bank"].own
    assert plain.test_metrics_["rmse"] < 1.2 < 9 < shifted.test_metrics_["rmse"]


def banded(scores, labels, floor, own_scores=None, sizes=None):
    flags = np.column_stack([np.ones(len(labels), bool), ~labels, labels])
    shares = shared(np.rint(scores * 2**20), np.random.default_rng(0))

    def party(engine):
        test = BandedTest(engine, shares[engine.number], 20, flags & engine.is_leader, floor)
        return test, None if sizes is None else test.lift(own_scores * engine.is_leader, sizes)

    return run_pair(party)


@slow
def test_no_band_under_the_floor_is_opened():
    """One customer's score stands out. With no floor, its band gives that score and the label."""
    rng = np.random.default_rng(0)
    scores, labels = np.append(rng.normal(size=299), 500), np.append(rng.random(299) < 0.3, True)
    (test, _), (partners, _) = banded(scores.clip(max=25), labels, Floor(20, binds=True))
    sizes = test._counts.sum(axis=1)
    assert sizes[sizes > 0].min() >= 20 and sizes.sum() == 300 and not partners._counts.any()
    assert test._scores[sizes > 0].max() < 3
    (control, _), _ = banded(scores.clip(max=25), labels, Floor(1, binds=True))
    last = np.flatnonzero(control._counts.any(axis=1))[-1]
    assert control._counts[last].tolist() == [0, 1]
    assert control._scores[last] == pytest.approx(25, abs=1.5)


@slow
def test_the_lifts_error_is_delongs_with_a_customers_rows_together():
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 4, 600)
    mine, theirs, luck = rng.normal(size=(3, 600)).repeat(sizes, axis=1)
    labels, units = mine + theirs / 2 + luck > 1, np.arange(600).repeat(sizes)
    (_, (_, lift)), _ = banded(mine + theirs / 2, labels, Floor(20, binds=True), mine, sizes)
    exact = auc_gain(labels, mine, mine + theirs / 2, units)
    assert lift.estimate == pytest.approx(exact.estimate, abs=0.001)
    assert lift.standard_error == pytest.approx(exact.standard_error, rel=0.05)
    assert lift.standard_error > 1.2 * auc_gain(labels, mine, mine + theirs / 2).standard_error


@slow
def test_screening_gives_the_lift_of_its_model_and_opens_no_score():
    federation = sites(FRAME, policy=hr.Policy())
    with federation.observe("bank") as bank, federation.observe("telco") as telco:
        lift = hr.screen(federation, "bad", n_estimators=5, max_depth=2).lift
    assert 0 < lift.low < lift.estimate < lift.high < 0.3
    assert lift.estimate == pytest.approx(lift.joint_auc - lift.own_auc, abs=1e-6)
    _, trained, tested = own(telco, "rows")
    assert len(tested) == lift.rows == 800 - len(trained) and not set(trained) & set(tested)
    assert "scores" not in revealed(bank) and "counts in bands" not in revealed(telco)
    releases = federation.vaults["telco"].releases
    assert (releases.jobs()["vertical jobs"], releases.scores()) == (3, {})


@slow
def test_a_refused_lift_leaves_the_information_values():
    found = hr.screen(sites(FRAME, policy=hr.Policy(max_vertical_jobs=1)), "bad")
    assert found.lift is None and len(found.columns) == 5 and "quota" in found.notes[-1]


@slow
def test_folds_divide_the_common_rows_and_a_search_finds_the_better_penalty():
    federation = sites(FRAME)
    with federation.observe("telco") as telco:
        found = hr.cross_validate(hr.LogisticRegression(), federation, "bad", cv=2)
    first_training, first, _, second = map(set, own(telco, "rows"))
    assert first_training == second and not first & second and len(first | second) == 800
    assert found["test_rows"].tolist() == [len(first), len(second)]
    assert found["test_auc"].mean() == pytest.approx(0.79, abs=0.03)
    search = hr.GridSearchCV(hr.LogisticRegression(), {"C": [1e-4, 1]}, cv=2, scoring="log_loss")
    search.fit(hr.simulate(DATED, id="id"), "bad", test="recent")
    assert search.best_params_ == {"C": 1}
    assert search.best_estimator_.test_metrics_["rows"] == len(TEST)


def test_a_search_that_the_quota_would_stop_uses_none_of_it():
    federation, model = sites(FRAME, policy={"telco": hr.Policy()}), hr.BoostingClassifier(1)
    with pytest.raises(hr.PolicyError, match=r"telco.*max_vertical_jobs = 21"):
        hr.GridSearchCV(model, {"max_depth": [1, 2]}).fit(federation, "bad")
    assert federation.vaults["telco"].releases.jobs()["vertical jobs"] == 0


def test_folds_of_a_table_of_flags_are_not_taken_for_nearly_the_same_rows():
    rng, vault = np.random.default_rng(0), MemoryStorage(hr.Policy())
    table = read_table({"id": np.arange(1000), "a": np.ones(1000), "b": rng.random(1000) < 0.001})
    job = VerticalJob(id_columns=("id",), roles=Roles(label="bad"), settings=None)
    remember_rows(job, table.take(np.arange(800)), vault)
    remember_rows(job, table.take(np.arange(195, 1000)), vault)
    with pytest.raises(hr.PolicyError, match="nearly, but not quite"):
        remember_rows(job, table.take(np.arange(801)), vault)


@slow
def test_a_fold_leaves_room_for_validation_rows():
    federation, model = sites(FRAME, policy=hr.Policy()), hr.BoostingClassifier(1, **SMALL)
    job = model._job(federation, "bad", validation=0.2)[1]
    record = federation.run(replace(job, test_fold=Fold(0, 2))).result.record
    assert 40 < record.validation_rows < 140 and 340 < record.rows + record.validation_rows < 460


def test_what_does_not_apply_is_refused():
    model, ruled = hr.LogisticRegression(), sites(FRAME, policy=hr.Policy())
    with pytest.raises(hr.SettingError, match="matched by an id"):
        model.fit(FRAME, "bad", test="recent")
    with pytest.raises(hr.SettingError, match="no folds by site"):
        hr.cross_validate(model, ruled, "bad", by="site")
    with pytest.raises(hr.PolicyError, match="different folds"):
        hr.cross_validate(model, ruled, "bad")
    with pytest.raises(hr.SettingError, match="two roles"):
        model.fit(ruled, "bad", test="recent", validation="recent")
    with pytest.raises(hr.PolicyError, match="'recent' as a validation flag"):
        model.fit(hr.simulate(DATED, id="id", study=hr.Study(id="id", label="bad")), test="recent")
