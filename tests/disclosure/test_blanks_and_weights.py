"""Neither a few blanks nor an extreme propensity shows a row. Each control has no rules."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import hedgerow as hr
from hedgerow.federation.secure_sum import as_floats
from hedgerow.protocols.horizontal import analysis, imputation, imputed_tables
from hedgerow.protocols.horizontal.lockstep import Bundle
from hedgerow.protocols.horizontal.regression import Fitted
from tests.classical.registers import STUDY, register, sites_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROWS = register(600)[["age", "marker", "smoker", "treated", "amount"]]
RULES = {"study": STUDY | {"label": "amount", "event": ()}}


def blanked(**places):
    return ROWS.assign(**{n: ROWS[n].mask(ROWS.index.isin(at)) for n, at in places.items()})


def label_total(sites, *columns):
    """What the coordinator works out from one fit's set-up: its rows, and their labels' sum."""
    drop = [name for name in ("age", "marker", "smoker") if name not in columns]
    with sites.observe() as view:
        hr.LinearRegression(blanks="complete").fit(sites, "amount", drop=drop)
    agreed = view.messages(analysis.Agreement)[0]
    return np.array([agreed.census.rows, agreed.census.rows * agreed.label_mean])


@pytest.mark.parametrize("rules", [{}, RULES], ids=["control", "ruled"])
@pytest.mark.parametrize(
    ("blanks", "signs"),
    [
        ({"age": [7]}, {(): 1, ("age",): -1}),
        ({"age": range(7, 50), "marker": range(8, 50)}, {("marker",): 1, ("age",): -1}),
        (  # no two of these sets are near, but all four leave the one row that lacks both
            {"age": [7, *range(100, 140)], "marker": [7, *range(200, 240)]},
            {(): 1, ("age",): -1, ("marker",): -1, ("age", "marker"): 1},
        ),
    ],
)
def test_fits_on_complete_cases_do_not_differ_by_a_row(rules, blanks, signs):
    sites = sites_of(blanked(**blanks), **rules)
    n_rows, label = sum(sign * label_total(sites, *columns) for columns, sign in signs.items())
    assert (abs(label - ROWS.amount[7]) < 1e-4) == (not rules)
    assert abs(n_rows) >= 19 if rules else n_rows == 1


def test_the_excluded_rows_do_not_count_a_few_blanks_and_stay_the_same():
    for n_blanks in (1, 3, 10):
        sites = sites_of(blanked(age=range(n_blanks)), **RULES)
        first, second = (
            hr.LinearRegression(blanks="complete", random_state=seed).fit(sites, "amount")
            for seed in (0, 1)
        )
        assert first.summary().cases.excluded in (20, 21)  # two draws can share a bin
        assert first.coef_ == pytest.approx(second.coef_)
        assert "drawn at random" in str(first.summary())
        assert any("by 0.2 standard errors" in note for note in first.notes_)


@pytest.mark.slow
@pytest.mark.parametrize("is_control", [True, False])
def test_the_cells_that_are_imputed_too_do_not_show_in_a_mean(is_control, monkeypatch):
    """A line passes through the means, so a plain fit gives the sum of all the known values.
    Imputation's set-up gives that of those which it keeps. The control only fills the floor."""
    if is_control:
        monkeypatch.setattr(imputed_tables, "padded_size", lambda _, floor: floor)
    rows = blanked(marker=range(19))[["marker", "amount"]]
    sites = sites_of(rows, study={"label": "amount"})
    with sites.observe() as view:
        hr.LinearRegression(blanks="impute", imputations=2).fit(sites, "amount")
    agreed, line = view.messages(analysis.Agreement)[0], hr.LinearRegression().fit(sites, "amount")
    total = len(rows) * (agreed.label_mean - line.intercept_) / line.coef_[0]
    total -= 19 * line.model_.design.terms[0].centre
    drawn = total - (len(rows) - (20 if is_control else 40)) * agreed.design.terms[0].centre
    assert ((rows.marker - drawn).abs().min() < 1e-6) == is_control


@pytest.mark.slow
def test_sites_remember_complete_cases_when_they_restart(tmp_path):
    rows = blanked(age=range(7, 50), marker=range(8, 50))
    found = [label_total(sites_of(rows, folder=tmp_path, **RULES), c)[0] for c in ("age", "marker")]
    assert found[0] == len(rows) - 43 and found[0] - found[1] >= 20


@pytest.mark.slow
@pytest.mark.parametrize("rules", [{}, RULES], ids=["control", "ruled"])
def test_the_imputations_fits_do_not_show_a_site_the_row_with_the_blank(rules, monkeypatch):
    """They differ along that row's columns, times an inverse Hessian that a site can estimate."""
    seen, usual = [], analysis.pool
    monkeypatch.setattr(analysis, "pool", lambda *given: seen.append(given) or usual(*given))
    rows = blanked(marker=[500])
    hr.LinearRegression(blanks="impute", imputations=6).fit(sites_of(rows, **rules), "amount")
    heads, design = seen[0][:2]
    x = np.column_stack([np.ones(len(ROWS)), ROWS[design.names]])
    moves = np.diff([head.in_own_units(design)[0] for head in heads], axis=0) @ (x.T @ x)
    moves = np.delete(moves, 1 + design.names.index("marker"), axis=1)
    direction = np.linalg.svd(moves)[2][0]
    known = ROWS.drop(columns=["marker", "amount"]).loc[500]
    assert (np.abs(direction[1:] / direction[0] - known).max() < 0.1) == (not rules)


@pytest.mark.slow
@pytest.mark.parametrize("is_control", [True, False])
def test_the_coordinator_sees_no_hessian_and_no_imputation_s_fit(is_control, monkeypatch):
    """An entry of a linear imputation model's Hessian counts the rows in which two levels meet."""
    if is_control:
        monkeypatch.setattr(imputation, "random_basis", lambda _, size: np.eye(size))
    rows = blanked(marker=range(0, 600, 5))
    sites, seen = sites_of(rows, **RULES), rows.dropna()
    with sites.observe() as view:
        hr.LinearRegression(blanks="impute", imputations=7).fit(sites, "amount")
    systems = [as_floats(t) for t, *_ in view.totals() if np.shape(t)[1:2] == (7,)]
    meetings = pd.crosstab(seen.smoker, seen.treated).to_numpy().ravel()
    assert (np.abs(np.ravel(systems)[:, None] - meetings).min() < 1e-6) == is_control
    assert len(systems) == 3 and len(view.messages(Fitted)) == len(sites.names)
    bodies = [body for bundle in view.messages(Bundle) for own in bundle.by_task for body in own]
    assert bodies and not any(b"coefficients" in body for body in bodies)


@pytest.mark.slow
def test_the_sites_see_only_draws_from_an_imputation_model_s_posterior(monkeypatch):
    rows, seen, usual = blanked(marker=range(0, 600, 5)), [], imputation._solve
    monkeypatch.setattr(imputation, "_solve", lambda *given: seen.append(usual(*given)) or seen[-1])
    hr.LinearRegression(blanks="impute", imputations=60).fit(sites_of(rows), "amount")
    peer = smf.ols("marker ~ age + smoker + treated + amount", rows).fit()
    error = peer.bse.age * rows.age.std() / rows.marker.std()
    squares, _, slopes = seen[-1][:, :3].T
    assert slopes.std(ddof=1) == pytest.approx(error, rel=0.4)
    assert squares.std(ddof=1) / squares.mean() == pytest.approx(
        (2 / peer.df_resid) ** 0.5, rel=0.4
    )


@pytest.mark.parametrize("rules", [{}, RULES], ids=["control", "ruled"])
def test_an_extreme_weight_does_not_show_its_row(rules):
    """The weighted mean less the plain one is nearly all that row's, if its weight is known."""
    rows = register(3000)[["age", "treated", "amount"]]
    rows["treated"] = 1 * (np.random.default_rng(0).logistic(size=3000) < rows.age)
    rows.loc[7, ["age", "treated", "amount"]] = -5.7, 1, 3.0
    sites, treated = sites_of(rows, **rules), rows[rows.treated == 1]
    model = hr.LogisticRegression(formula="treated ~ age").fit(sites)
    fit = hr.LinearRegression(formula="amount ~ treated", propensity=model, errors="model")
    mean, w = fit.fit(sites).intercept_ + fit.coef_[0], 1 / model.predict_proba(treated)[:, 1]
    assert fit.summary().cases.weights.are_capped == bool(rules)
    rows.loc[7, "amount"] = -3.0
    fit.fit(sites_of(rows, models=[model], **rules))
    # How far that row's label moves the result, against the noise of the others' unknown labels.
    signal = mean - fit.intercept_ - fit.coef_[0]
    noise = np.sqrt(np.sort((w - w.mean()) ** 2)[:-1].sum()) / w.sum()
    assert (signal / 6 / noise > 3) if not rules else (signal / 6 / noise < 1.3)


def test_the_model_and_the_treatment_need_the_sites_consent():
    outside = hr.LogisticRegression(formula="treated ~ age").fit(ROWS)
    fit = hr.LinearRegression(formula="amount ~ treated", propensity=outside).fit
    for use in (fit, lambda sites: hr.balance(sites, outside)):
        with pytest.raises(hr.PolicyError, match="did not help to train"):
            use(sites_of(ROWS, **RULES))
        with pytest.raises(hr.PolicyError, match="does not declare 'treated'"):
            use(sites_of(ROWS, study={"label": "amount"}, models=[outside]))
    for study in ({"label": "amount", "groups": "treated"}, {"label": ["amount", "treated"]}):
        assert fit(sites_of(ROWS, study=study, models=[outside])).summary()["treated"].p_value < 1


def test_balance_shows_no_small_cell():
    rows = ROWS.assign(ward=np.where(ROWS.index % 2, "east", "west"))
    rare = [*rows.index[rows.treated == 0][:40], *rows.index[rows.treated == 1][:3]]
    rows.loc[rare, "ward"] = "north"
    sites = sites_of(rows, **RULES)
    found = hr.balance(
        sites, hr.LogisticRegression(formula="treated ~ age").fit(sites), columns="ward"
    )
    north = found.to_frame().set_index("level").loc["north"]
    assert north.drop("column").isna().all()  # the controls' too, or the whole would give it
    assert min(min(band.control, band.treated) for band in found.overlap) >= 20
    # The control: with a floor of 1, the same table has the three.
    sites = sites_of(rows, policy=hr.Policy(min_leaf=1, actions=("train", "stats")))
    found = hr.balance(
        sites, hr.LogisticRegression(formula="treated ~ age").fit(sites), columns="ward"
    )
    assert found.before.groups["1"].columns["ward"].categories["north"] == 3
