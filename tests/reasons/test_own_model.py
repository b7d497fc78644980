"""Ids that a partner lacks are scored from the label holder's own columns."""

import numpy as np
import pandas as pd
import pytest
from msgspec import UNSET
from msgspec.structs import replace
from sklearn.base import clone

import hedgerow as hr
from tests.reasons.lending import BANK, customers, sites

pytestmark = pytest.mark.filterwarnings("ignore:.*scored from the label")
slow = pytest.mark.slow
SMALL = {"max_depth": 2, "max_bins": 8}
FRAME = customers(500)
IS_OWN = (FRAME.id % 5 == 0).to_numpy()


def quick(**options):
    return hr.BoostingClassifier(2, protocol="buckets", epsilon=50, **SMALL, **options)


def outputs(model, rows):
    return getattr(model, "predict_proba", model.predict)(rows)


@pytest.mark.parametrize(
    ("model", "label"),
    [
        (hr.LogisticRegression(min_samples_leaf=20), "binary"),
        (quick(monotonic_cst={"income": -1}), "binary"),
        pytest.param(hr.BoostingClassifier(2, **SMALL), "classes", marks=slow),
        pytest.param(hr.TreeRegressor(protocol="two-party", **SMALL), "amount", marks=slow),
    ],
)
def test_it_is_the_model_that_the_label_holder_would_train_alone(model, label):
    frame = customers(500, label=label)
    model.set_params(min_samples_leaf=20).fit(sites(frame), "y")
    alone = clone(model).set_params(protocol=None, epsilon=None).fit(frame[[*BANK, "y"]], "y")
    predicted = outputs(model, sites(frame))
    np.testing.assert_allclose(predicted[IS_OWN], outputs(alone, frame[IS_OWN]), rtol=1e-6)
    assert (hr.predict(model, sites(frame))["source"] == np.where(IS_OWN, "own", "joint")).all()
    assert not model.model_.parts["telco"].own


def test_rows_beyond_the_common_ones_may_lack_a_label_and_the_positive_class_is_kept():
    frame = FRAME.assign(y=FRAME.y.mask(FRAME.id % 25 == 0).mask(FRAME.id == 5, "unknown"))
    model = quick().fit(sites(frame), "y", positive="no")
    part = model.model_.parts["bank"]
    assert part.own.target == part.label.target
    assert part.own.trees[0].rows[0] == 500 - 20 - 1


@pytest.mark.parametrize("model", [quick(), hr.LogisticRegression()])
def test_a_label_holder_with_no_columns_gives_the_base_rate(model):
    model.fit(sites(FRAME, own=[]), "y")
    columns = hr.predict(model, sites(FRAME, own=[]), reasons=1)
    assert columns["probability_yes"][IS_OWN] == pytest.approx((FRAME.y == "yes").mean(), abs=0.01)
    assert set(columns["reason_1"][IS_OWN]) == {None}


def test_own_rows_have_reasons_from_the_own_model_even_with_no_common_id():
    model = quick().fit(sites(FRAME), "y")
    columns = pd.DataFrame(hr.predict(model, sites(FRAME), reasons=4))
    assert set(columns.reason_1[IS_OWN]) == set(BANK)
    assert (columns.reason_3.isna() == IS_OWN).all() and columns.reason_4.isna().all()
    scores = columns.filter(regex="contribution|base").sum(axis=1)
    np.testing.assert_allclose(1 / (1 + np.exp(-scores)), columns.probability_yes, atol=1e-6)
    strangers = hr.simulate(
        {"bank": FRAME[:1][["id", *BANK]], "telco": FRAME[1:].drop(columns="y")}, id="id"
    )
    alone = hr.predict(model, strangers, reasons=1)
    assert (alone["source"][0], alone["reason_1"][0]) == ("own", columns.reason_1[0])


def test_ids_that_are_written_differently_do_not_put_everyone_on_the_own_model():
    model, telco = quick().fit(sites(FRAME), "y"), FRAME.drop(columns="y")
    by_site = {"bank": FRAME[["id", *BANK]], "telco": telco.assign(id=telco.id.map("+{}".format))}
    with pytest.raises(hr.DataError, match="write ids alike"):
        model.predict(hr.simulate(by_site, id="id"))


def test_an_earlier_model_keeps_its_empty_predictions():
    model = quick().fit(sites(FRAME), "y")
    model.model_.parts["bank"] = replace(model.model_.parts["bank"], own=UNSET)
    columns = pd.DataFrame(hr.predict(model, sites(FRAME), reasons=1))
    assert columns[IS_OWN].isna().all(axis=None) and columns[~IS_OWN].notna().all(axis=None)
    with pytest.warns(UserWarning, match="100 rows have no prediction"):
        model.predict(sites(FRAME))


def test_a_fault_in_the_other_rows_is_noted_and_spares_the_joint_model():
    frame = FRAME.assign(weight=np.where(FRAME.id == 0, -1, 1))
    with pytest.warns(UserWarning, match="could not train on its own columns"):
        model = quick().fit(sites(frame, own=[*BANK, "weight"]), "y", "weight")
    assert not model.model_.parts["bank"].own


def test_an_offset_is_a_reason_of_its_own():
    frame = customers(500, label="count").assign(exposure=np.linspace(-1, 1, 500))
    ours = {"own": [*BANK, "exposure"]}
    boosted = hr.BoostingRegressor(2, loss="poisson", protocol="buckets", epsilon=50, **SMALL)
    for model in (boosted, hr.PoissonRegressor()):
        model.fit(sites(frame, **ours), "y", offset="exposure")
        explained = hr.explain(model, sites(frame, **ours))
        np.testing.assert_allclose(explained.to_frame().exposure, frame.exposure, atol=1e-6)
        predicted = model.predict(sites(frame, **ours))
        np.testing.assert_allclose(np.exp(explained.scores[:, 0]), predicted, rtol=1e-5)
        assert np.ptp(explained.base[~IS_OWN]) < 0.02
