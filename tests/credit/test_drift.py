"""The population stability index."""

import json

import numpy as np
import pandas as pd
import pytest

import hedgerow as hr
from hedgerow.models.drift import stability
from tests.credit.test_scorecard import BANK, TELCO, two_companies
from tests.helpers import patients

OLD, NEW = patients(n=3000), patients(n=3000, seed=1)


def shifts(found):
    return {line.column: line.shift for line in found.indices if line.shift != "none"}


@pytest.fixture(scope="module")
def model():
    return hr.BoostingClassifier(5, max_depth=2).fit(OLD, "y")


def test_the_index_is_the_usual_one_on_deciles(model):
    new = NEW.assign(dose=NEW.dose + 0.5)
    edges = [-np.inf, *OLD.dose.quantile(np.arange(1, 10) / 10), np.inf]
    now, then = (pd.cut(t.dose, edges).value_counts(normalize=True) for t in (new, OLD))
    found = hr.drift(model, new, OLD).to_frame().set_index("column").stability_index
    assert found["dose"] == pytest.approx(((now - then) * np.log(now / then)).sum(), rel=0.01)


@pytest.mark.parametrize(
    ("column", "change"),
    [
        ("age", lambda cells: cells * 12),  # which `predict` would refuse
        ("ward", lambda cells: cells.replace("east", "annex")),
        ("marker", lambda cells: cells.fillna(0)),
        ("smoker", lambda cells: cells | True),
        ("admitted", lambda cells: cells + pd.Timedelta(days=400)),
    ],
)
def test_only_the_column_that_moved_is_named(model, column, change):
    found = shifts(hr.drift(model, NEW.assign(**{column: change(NEW[column])}), OLD))
    assert found.pop(column) == "large" and set(found) <= {"(score)"}


def test_another_spelling_is_no_drift(model):
    new = NEW.assign(ward=NEW.ward.str.upper(), smoker=np.where(NEW.smoker, "Y", "N"))
    assert hr.drift(model, new, OLD) == hr.drift(model, NEW, OLD)


def test_an_error_says_which_table_it_is_in(model):
    with pytest.raises(hr.DataError, match=r"training rows: .*'dose'"):
        hr.drift(model, NEW, OLD.drop(columns="dose"))


def test_a_move_below_the_commonest_value_shows():
    zeros = np.arange(1000) // 950 * 1.0
    assert stability("x", -(np.arange(1000) // 500) * 1.0, zeros).shift == "large"


def test_chance_exceeds_its_bound_once_in_twenty():
    rng = np.random.default_rng(0)
    found = [stability("x", rng.normal(size=300), rng.normal(size=2000)) for _ in range(1000)]
    assert 0.03 < np.mean([line.stability_index > line.by_chance for line in found]) < 0.07


@pytest.mark.slow
def test_each_company_sees_its_own_columns_and_the_label_holder_the_score(hedgerow):
    old, new = OLD[:1000], NEW[:1000].assign(dose=NEW.dose[:1000] / 5 + 0.8)
    model = hr.BoostingClassifier(4, max_depth=2).fit(two_companies(old), "y")
    model.save("credit")
    for name, frame in {"old": old, "new": new}.items():
        frame[BANK].to_csv(f"bank_{name}.csv", index=False)
        frame[TELCO].to_csv(f"telco_{name}.csv", index=False, sep=";")
        pd.DataFrame(hr.predict(model, two_companies(frame))).to_csv(f"{name}.csv", index=False)

    def moved(line):
        lines = json.loads(hedgerow(f"drift {line} --json --out drift.csv").out)["indices"]
        return {line["column"]: line["shift"] != "none" for line in lines}

    bank = moved(
        "credit bank_new.csv --training bank_old.csv --scores new.csv --training-scores old.csv"
    )
    telco = moved("credit/telco.json telco_new.csv --training telco_old.csv")
    assert bank == {"(score)": True, "age": False, "ward": False}
    assert telco == {name: name == "dose" for name in TELCO}
    refused = hedgerow("drift credit bank_new.csv --training bank_old.csv --scores new.csv", False)
    assert "both" in refused.err
