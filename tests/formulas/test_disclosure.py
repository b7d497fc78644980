"""No formula isolates a row. Each control makes the same fit at sites that have a floor of 1."""

from contextlib import suppress

import numpy as np
import pytest

import hedgerow as hr
from hedgerow.errors import PolicyError
from hedgerow.protocols.horizontal.parametric import Agreement
from hedgerow.protocols.horizontal.setup.knots import reach
from tests.formulas.trial import hospitals, trial

ROW = 7


def table():
    """The label is noise, so a fit that predicts the row's has given it away."""
    frame, rng = trial(), np.random.default_rng(5)
    flags = {name: rng.integers(2, size=len(frame)) for name in "abcd"}
    frame = frame.assign(secret=rng.normal(size=len(frame)), **flags)
    frame.loc[(frame[list("abcd")] == 1).all(axis=1), "d"] = 0
    frame.loc[ROW, [*"abcd", "age", "bmi", "secret"]] = [1, 1, 1, 1, 110, 25.005, 4.0]
    frame["twin"] = frame.bmi.where(frame.index != ROW, 26)
    frame["near"] = frame.sex.where(
        ~frame.index.isin([ROW, 8, 9]), frame.sex.map({"F": "M", "M": "F"})
    )
    frame["dose"] = np.where(frame.sex == frame.sex[ROW], 0, frame.years)
    frame.loc[ROW, "dose"] = 1
    return frame.assign(ward=frame.stage.where(frame.index != ROW, "isolation"))


TABLE = table()
ISOLATING = {
    "exp(age/3)": "each side of its mean",
    "I(1/(bmi - 30))": "each side of its mean",
    "poly(age, 6)": "leverage",
    "bs(bmi, degree=1, knots=c(25.001, 25.005, 25.009))": "each side of the knot",
    "a * b * c * d": "Each combination of levels in a:b:d|a:b:c:d",
    "factor(a):factor(b):factor(c):factor(d)": "Each combination",
    "I((a + 9) * (b + 9) * (c + 9) * (d + 9)) + (a + b + c + d)^3": "Each combination",
    "ward": "Each level of ward",
    "sex * dose": "that is not 0",
    "bmi + twin": "leverage",
    "I(twin - bmi)": "each side of its mean",
}


def unguarded(terms, frame=TABLE):
    model = hr.LinearRegression(formula=f"secret ~ {terms}", min_samples_leaf=1)
    return model.fit(hospitals(frame, min_leaf=1))


@pytest.mark.parametrize("terms", ISOLATING)
@pytest.mark.slow
def test_a_formula_that_would_show_a_label_stops_before_the_design_is_released(terms):
    frame = TABLE
    if "bmi - 30" in terms:
        frame = TABLE[TABLE.bmi != 30].assign(bmi=TABLE.bmi.where(TABLE.index != ROW, 30.00001))
    assert unguarded(terms, frame).predict(frame.loc[[ROW]])[0] == pytest.approx(4, abs=0.3)
    sites = hospitals(frame)
    with sites.observe() as view, pytest.raises(PolicyError, match=ISOLATING[terms]):
        hr.LinearRegression(formula=f"secret ~ {terms}").fit(sites)
    assert not view.messages(Agreement) and not view.totals()[1:]


def test_columns_that_differ_in_a_few_rows_are_refused():
    with pytest.raises(PolicyError, match="nearly determine"):
        hr.LinearRegression(formula="secret ~ sex + near").fit(hospitals(TABLE))


def test_three_fits_cannot_make_a_narrow_spline_between_them():
    """Each fit gives the label's sum under one hinge, and their second difference is one row's."""
    hinges = [f"bs(bmi, degree=1, knots={knot})" for knot in (25.001, 25.005, 25.009)]
    sums = [
        unguarded(hinge).predict(TABLE) @ (TABLE.bmi - knot).clip(0)
        for hinge, knot in zip(hinges, (25.001, 25.005, 25.009), strict=True)
    ]
    assert (sums[0] - 2 * sums[1] + sums[2]) / 0.004 == pytest.approx(4, abs=0.01)
    for hinge in hinges:
        with pytest.raises(PolicyError, match="each side of the knot"):
            hr.LinearRegression(formula=f"secret ~ {hinge}").fit(hospitals(TABLE))


def label_from(fits, frame, sites):
    """The nearest that the fits' normal equations come to the first row's label, and its share in
    that mix. It uses the fits that the sites allow."""
    columns, sums = [np.ones(len(frame))], []
    for terms, column in fits.items():
        with suppress(PolicyError):
            model = hr.LinearRegression(formula=f"secret ~ {terms}").fit(sites)
            fitted = model.predict(frame)
            columns.append((column - column.mean()) / column.std())
            sums = [fitted.sum(), *sums[1:], fitted @ columns[-1]]
    mix = np.linalg.pinv(np.array(columns).T, 1e-12)[:, 0]
    return (mix @ sums, mix @ np.array(columns)[:, 0]) if sums else (0, 0)


def mixtures():
    frame = TABLE.drop(index=ROW).reset_index(drop=True)
    frame.loc[0, ["a", "bmi", "secret"]] = [2, frame.bmi.max() + 2, 4.0]
    rates = (-0.12, -0.09, -0.06, -0.03, 0.03, 0.06, 0.09)
    return frame, {
        "square": {"a": frame.a, "I(a^2)": frame.a**2},
        "exponentials": {f"exp({rate} * bmi)": np.exp(rate * frame.bmi) for rate in rates},
    }


@pytest.mark.parametrize("name", ["square", pytest.param("exponentials", marks=pytest.mark.slow)])
def test_fits_that_each_pass_cannot_be_mixed_into_one_rows_label(name):
    frame, fits = mixtures()
    found, _ = label_from(fits[name], frame, hr.simulate([frame[::2], frame[1::2]]))
    assert found == pytest.approx(4, abs=0.6)
    assert label_from(fits[name], frame, hospitals(frame))[1] < 0.9


def test_coefficients_are_too_coarse_for_a_mix_that_the_check_cannot_resolve():
    frame, _ = mixtures()
    fits = {"a": frame.a, "exp(1e-6 * a)": np.expm1(1e-6 * frame.a)}
    found, share = label_from(fits, frame, hospitals(frame))
    assert share < 0.9 or abs(found - 4) > 1
    found, _ = label_from(fits, frame, hr.simulate([frame[::2], frame[1::2]]))
    assert found == pytest.approx(4, abs=0.1)


@pytest.mark.slow
def test_what_was_fitted_before_and_plain_columns_stay_open_after_a_refusal():
    frame, fits = mixtures()
    label_from(fits["exponentials"], frame, sites := hospitals(frame))
    with pytest.raises(PolicyError, match="other fits"):
        hr.LinearRegression(formula="secret ~ exp(0.1 * bmi)").fit(sites)
    for formula in ("secret ~ exp(-0.12 * bmi) + ns(age, 3)", "secret ~ bmi", "cost ~ log(bmi)"):
        hr.LinearRegression(formula=formula).fit(sites)


def test_of_any_two_knots_one_reaches_no_further_than_the_other():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        a, b = (round(rng.uniform(-30, 30), int(rng.integers(-1, 3))) for _ in "ab")
        assert a == b or min(reach(a), reach(b)) <= abs(a - b) * (1 + 1e-9)


def test_none_and_too_few_are_refused_alike_as_are_overflow_and_steepness():
    def refusal(terms, frame=TABLE):
        with pytest.raises(PolicyError) as raised:
            hr.LinearRegression(formula=f"secret ~ {terms}").fit(hospitals(frame))
        return str(raised.value).replace(terms, "")

    assert refusal("a:b:c:d") == refusal("a:b:c:d", TABLE.drop(index=ROW))
    assert refusal("exp(age/3)") == refusal("exp(age)") == refusal("exp(9 * age)")


def test_derived_columns_are_counted_over_all_fits():
    sites = hospitals(trial(), min_rows_per_parameter=500)  # 6 columns
    for terms in ("ns(age, 4) + stage", "ns(age, 4) + sex * bmi", "I(age/10) + log(bmi)"):
        hr.LinearRegression(formula=f"cost ~ {terms}").fit(sites)
    with pytest.raises(PolicyError, match="earlier formulas"):
        hr.LinearRegression(formula="cost ~ sqrt(bmi)").fit(sites)
    hr.LinearRegression(formula="cost ~ ns(age, 4) + log(bmi) + years").fit(sites)


def test_terms_meet_the_study_and_the_policy(tmp_path):
    (study := tmp_path / "study.toml").write_text('label = ["cost", "y"]')
    declared = hr.simulate([TABLE[at::3] for at in range(3)], study=study)
    for sites, terms, words in [
        (declared, "age:y", "is a label"),
        (declared, "age + offset(log(years))", "as an offset"),
        (hospitals(TABLE, forbidden_columns=("bmi",)), "log(bmi)", "bmi"),
        (hospitals(TABLE), "age + site", "allow_site_folds"),
    ]:
        with pytest.raises(PolicyError, match=words):
            hr.LinearRegression(formula=f"cost ~ {terms}").fit(sites)
