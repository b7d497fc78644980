"""A formula's model in use: predictions, files, subsets, the command line, and refusals."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from typer.testing import CliRunner

import hedgerow as hr
from hedgerow.cli.main import app
from hedgerow.errors import DataError, SettingError
from hedgerow.protocols.horizontal.parametric import Agreement
from tests.formulas.trial import hospitals, trial

TRIAL = trial()
FORMULA = "y ~ bs(age, df=4) + sex * treated"


@pytest.fixture(scope="module")
def model():
    return hr.LogisticRegression(formula=FORMULA).fit(hospitals(TRIAL))


def test_a_saved_model_predicts_from_the_raw_columns(model, tmp_path):
    model.save(tmp_path / "model.json")
    loaded, rows = hr.load(tmp_path / "model.json"), TRIAL[["treated", "sex", "age"]]
    np.testing.assert_array_equal(loaded.predict_proba(rows), model.predict_proba(TRIAL))
    assert (loaded.formula, loaded.knots_) == (clone(model).formula, model.knots_)
    assert loaded.terms_[-3:] == ["sexM", "treated", "sexM:treated"]
    assert loaded.coef_[0, -1] == pytest.approx(model.summary()["sexM:treated"].coefficient)
    assert "Knots of bs(age, df = 4): 60" in repr(loaded.summary())


def test_a_saved_model_with_only_an_intercept_predicts(tmp_path):
    hr.LinearRegression(formula="cost ~ 1").fit(hospitals(TRIAL)).save(tmp_path / "mean.json")
    assert hr.load(tmp_path / "mean.json").predict(TRIAL[:2]) == pytest.approx(TRIAL.cost.mean())


def test_a_blank_or_a_new_level_has_no_prediction_and_is_not_evaluated(model):
    rows = TRIAL.copy()
    rows.loc[:29, "age"], rows.loc[30, "sex"] = np.nan, "unknown"
    with pytest.warns(UserWarning, match="31 of the rows have no prediction"):
        assert np.isnan(model.predict_proba(rows)[:, 1]).tolist() == [True] * 31 + [False] * 1469
    with pytest.warns(UserWarning, match="left out of the metrics"):
        metrics = model.evaluate(rows)
    assert metrics["rows"] == 1469
    assert metrics["log_loss"] == pytest.approx(model.evaluate(TRIAL[31:])["log_loss"])


def test_only_the_formulas_columns_decide_the_complete_cases_or_need_agree():
    rows = TRIAL.assign(bmi=np.nan, age=TRIAL.age.where(TRIAL.index >= 90))
    tables = [rows[::3].drop(columns="stage"), rows[1::3].assign(years="?"), rows[2::3]]
    model = hr.LinearRegression(formula="cost ~ log(age)").fit(
        hr.simulate(tables, policy=hr.Policy())
    )
    slope = np.polyfit(np.log(rows.age[90:]), rows.cost[90:], 1)[0]
    assert (model.n_rows_, model.coef_[0]) == (1410, pytest.approx(slope))
    assert "omplete cases" in repr(model.summary())


def test_a_study_gives_the_label_the_reference_level_and_a_subset(tmp_path):
    (study := tmp_path / "study.toml").write_text(
        'label = "cost"\ncolumns.stage.categories = ["III", "II", "I"]\nsubsets.old = "age >= 60"'
    )
    sites = hr.simulate([TRIAL[at::3] for at in range(3)], study=study)
    model = hr.LinearRegression(formula="~ stage").fit(sites, subset="old")
    means = TRIAL[TRIAL.age >= 60].groupby("stage").cost.mean()
    assert model.terms_ == ["stageII", "stageI"]
    np.testing.assert_allclose(model.coef_, means[["II", "I"]] - means["III"])


def test_a_term_for_the_site_is_evaluated_there_and_needs_a_column_elsewhere():
    sites = hospitals(TRIAL, allow_site_folds=True, actions=("train", "evaluate"))
    model = hr.LinearRegression(formula="cost ~ age + site").fit(sites, validation=0.2)
    named = TRIAL.assign(site=np.resize(["hull", "leeds", "york"], len(TRIAL)))
    rmse = np.sqrt(np.mean((model.predict(named) - TRIAL.cost) ** 2))
    assert model.evaluate(sites)["rmse"] == pytest.approx(rmse, rel=0.02)
    assert model.validation_metrics_["rmse"] == pytest.approx(rmse, rel=0.2)
    with pytest.raises(DataError, match="column 'site'"):
        model.predict(TRIAL)


def test_an_offset_and_a_transformed_label_apply_to_new_rows():
    counts = hr.PoissonRegressor(formula="visits ~ sex + offset(log(years))").fit(TRIAL)
    assert counts.predict(TRIAL).sum() == pytest.approx(TRIAL.visits.sum())
    costs = hr.LinearRegression(formula="log(cost) ~ 1").fit(TRIAL)
    assert costs.evaluate(TRIAL)["rmse"] == pytest.approx(np.log(TRIAL.cost).std(ddof=0))


@pytest.mark.parametrize(
    ("column", "factor", "words"), [("age", 365, "other units"), ("y", 2, "coded another way")]
)
def test_a_site_that_is_unlike_the_others_still_stops_the_job(column, factor, words):
    """That comparison has no round trip of its own in a regression."""
    odd = TRIAL[2::3].assign(**{column: (TRIAL[column] + 1) * factor})
    sites = hr.simulate([TRIAL[::3], TRIAL[1::3], odd], policy=hr.Policy())
    with sites.observe() as view, pytest.raises(DataError, match=words):
        hr.LogisticRegression(formula=FORMULA).fit(sites)
    assert not view.totals() and not view.messages(Agreement)


def test_several_classes_take_a_formula():
    model = hr.LogisticRegression(formula="stage ~ 0 + sex").fit(hospitals(TRIAL))
    shares = pd.crosstab(TRIAL.sex, TRIAL.stage, normalize="index")
    np.testing.assert_allclose(model.predict_proba({"sex": ["F", "M"]}), shares, atol=1e-7)


@pytest.mark.parametrize(
    ("formula", "options", "error", "words"),
    [
        ("cost ~ agee", {}, DataError, "no column 'agee'"),
        ("cost ~ log(sex)", {}, DataError, "needs numbers"),
        ("cost ~ log(treated)", {}, DataError, "above 0"),
        ("log(visits) ~ age", {}, DataError, "undefined"),
        ("cost ~ ns(treated, 3)", {}, DataError, "smaller df"),
        ("cost ~ poly(treated, 2)", {}, DataError, "number of values"),
        ("cost ~ relevel(sex, 'X')", {}, SettingError, "are 'F', 'M'"),
        ("cost ~ age", {"y": "visits"}, SettingError, "names the label"),
        ("cost ~ age", {"drop": "age"}, SettingError, "dropped"),
        ("cost ~ cost", {}, SettingError, "another role"),
        ("Surv(time, died) ~ age", {}, SettingError, "CoxRegression"),
    ],
)
def test_a_formula_that_does_not_suit_the_table_is_refused(formula, options, error, words):
    with pytest.raises(error, match=words):
        hr.LinearRegression(formula=formula).fit(TRIAL, **options)


def test_what_cannot_take_a_formula_says_so(model, tmp_path):
    halves = [TRIAL[["cost", "age"]].reset_index(), TRIAL[["bmi"]].reset_index()]
    with pytest.raises(SettingError, match="no id"):
        hr.LinearRegression(formula="cost ~ age").fit(hr.simulate(halves, id="index"))
    with pytest.raises(SettingError, match="no epsilon"):
        hr.LinearRegression(formula="cost ~ age", epsilon=1).fit(hospitals(TRIAL))
    pytest.importorskip("onnx")
    with pytest.raises(SettingError, match="with a formula"):
        model.export(tmp_path / "model.onnx")


@pytest.mark.slow
def test_the_command_line_trains_summarises_evaluates_and_predicts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for at, name in enumerate(files := ["a.csv", "b.csv", "c.csv"]):
        TRIAL[at::3].to_csv(name, index=False)

    def run(*words):
        result = CliRunner().invoke(app, words)
        if result.exception:
            raise result.exception
        return result.stdout

    for formula, term in [(FORMULA, "sexM:treated"), ("Surv(time, died) ~ log(age)", "log(age)")]:
        run("train", *files, "--model", "linear", "--formula", formula, "--out", "m.json")
        run("summary", "m.json", "--out", "table.csv")
        assert pd.read_csv("table.csv").term.iloc[-1] == term
        assert '"rows": 1500' in json.dumps(json.loads(run("evaluate", "m.json", *files, "--json")))
        run("predict", "m.json", "a.csv", "--out", "scores.csv")
        assert len(pd.read_csv("scores.csv").dropna()) == 500
    with pytest.raises(SettingError, match="for the model 'linear'"):
        run("train", *files, "--formula", FORMULA, "--out", "trees.json")
