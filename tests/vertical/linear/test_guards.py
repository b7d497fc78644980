"""What is refused, and what is kept out of a fit because its coefficient would expose a row."""

import numpy as np
import pytest

import hedgerow as hr
from hedgerow.data.read import read_table
from hedgerow.protocols.vertical.linear import job
from tests.deployment.wiretap import tapped
from tests.vertical.linear.cases import customers, pooled, sites_of
from tests.vertical.parties import tables
from tests.vertical.test_bad_messages import array

FRAME = customers("regression")
ROWS = np.arange(800)
pytestmark = pytest.mark.filterwarnings("ignore:Site .* of its columns")


def with_partner_columns(frame=FRAME, policy=None, **columns):
    by_site = tables(frame)
    by_site["telco"] = by_site["telco"].sort_index().assign(**columns)
    return hr.simulate(by_site, id="id", policy=policy)


@pytest.mark.parametrize(
    ("column", "most"),
    [
        ((ROWS == 7) * 1.0, 0.05),
        (np.where(ROWS == 7, np.nan, FRAME.age**2), 0.05),
        (np.where(ROWS == 7, "rare", np.where(ROWS % 2, "odd", "even")), 0.05),
        ((FRAME.plan == "gold") ^ (ROWS == 7), 0.05),
        (FRAME.age**2 + 300 * (ROWS == 7), 0.6),
        (FRAME.age**2 - 1e6 * (ROWS == 7), 0.6),
        (FRAME.tenure + (ROWS == 7), 0.05),
    ],
    ids=["flag", "blank", "category", "near copy", "high", "far below", "nearly a number"],
)
@pytest.mark.parametrize(("minimum", "is_safe"), [(None, True), (1, False)])
@pytest.mark.slow
def test_a_partner_cannot_read_one_label_off_its_coefficients(column, most, minimum, is_safe):
    def terms_of_row_7(label):
        frame = FRAME.assign(y=FRAME.y.mask(ROWS == 7, label))
        sites = with_partner_columns(frame, probe=column)
        model = hr.LinearRegression(min_samples_leaf=minimum).fit(sites, "y")
        return model.model_.parts["telco"].scores(read_table(frame.assign(probe=column)))[0, 7]

    moved = (terms_of_row_7(1e6 + 1000) - terms_of_row_7(1e6)) / 1000
    assert moved < most if is_safe else moved > 0.9


def test_a_column_with_a_wild_value_is_clipped_and_still_counts():
    sites = with_partner_columns(calls=FRAME.calls.mask(ROWS == 7, 50))
    with pytest.warns(UserWarning, match="'telco' clipped the extremes of 1"):
        model = hr.LinearRegression().fit(sites, "y")
    summary, clean = model.summary(site="telco"), pooled(FRAME, "regression")
    assert summary["calls"].coefficient == pytest.approx(clean.params.calls, rel=0.3)
    assert "extremes of 'calls'" in repr(summary) and "left out" not in repr(summary)
    opened = model.open().predict(FRAME.assign(calls=FRAME.calls.mask(ROWS == 7, 50)))
    assert model.predict(sites) == pytest.approx(opened, abs=2)


def test_merging_a_rare_category_or_a_few_blanks_is_announced():
    rare = {"plan": FRAME.plan.mask(ROWS < 3, "trial"), "calls": FRAME.calls.mask(ROWS < 3)}
    with pytest.warns(UserWarning, match="'telco' counted a few blanks.* in 2 of") as heard:
        model = hr.LinearRegression().fit(with_partner_columns(**rare), "y")
    assert "plan" not in str(heard[0].message)
    assert "in 'calls', 'plan'" in " ".join(model.model_.parts["telco"].notes)
    assert not hr.LinearRegression().fit(sites_of(FRAME), "y").model_.notes


def test_too_few_rows_for_the_columns_are_refused_where_the_floor_binds():
    wide = {f"x{k}": np.sin(k * k * ROWS) for k in range(1, 90)}
    with pytest.raises(hr.PolicyError, match=r"'telco'.*must be 10 training rows"):
        hr.LinearRegression().fit(with_partner_columns(policy=hr.Policy(), **wide), "y")
    assert len(hr.LinearRegression().fit(with_partner_columns(**wide), "y").open().coef_) == 96


@pytest.mark.parametrize(
    ("model", "columns", "roles", "message"),
    [
        (hr.PoissonRegressor(), {"y": 0}, {}, "one value"),
        (hr.LogisticRegression(), {"y": ROWS % 3}, {}, "binary, squared-error and Poisson"),
        (hr.PoissonRegressor(), {"exposure": 365}, {"offset": "exposure"}, "logarithm"),
        (hr.LinearRegression(1, l1_ratio=0.5), {}, {}, "ridge penalty only"),
        (hr.LinearRegression(solver="lbfgs"), {}, {}, "one solver"),
        (hr.CoxRegression(), {"held": True}, {"event": "held"}, "Poisson tasks only"),
        (hr.LogisticRegression(max_iter=1), {"y": FRAME.y > 1e6}, {}, "did not settle"),
    ],
)
def test_refusals(model, columns, roles, message):
    with pytest.raises((hr.DataError, hr.SettingError), match=message):
        model.fit(sites_of(FRAME.assign(**columns)), "y", **roles)


WEIGHT, HELD = {"sample_weight": "weight"}, {"validation": "held"}


@pytest.mark.parametrize(
    ("model", "columns", "roles", "message"),
    [
        (hr.LogisticRegression(), {"y": ROWS < 7}, {}, "classes of 'y' must have at least 20"),
        (hr.LinearRegression(), {"y": 3.5 + (ROWS < 7)}, {}, "commonest value must have"),
        (hr.LinearRegression(), {"held": ROWS < 7}, HELD, "20 rows"),
        (
            hr.LinearRegression(),
            {"held": ROWS < 21, "x": np.sin(ROWS)},
            HELD,
            "3 rows for each encoded column",
        ),
        (hr.LinearRegression(), {"weight": 1 + 1e6 * (ROWS < 7)}, WEIGHT, "training set must"),
        (hr.LinearRegression(), {"weight": 1 + 99 * (ROWS == 7)}, WEIGHT, "weights and offsets"),
        (hr.LinearRegression(), {"y": FRAME.y + 1e6 * (ROWS == 7)}, {}, "labels make the fit"),
        (hr.LinearRegression(), {"y": FRAME.debt + 1e-3 * (ROWS == 7)}, {}, "labels make the fit"),
        (hr.LogisticRegression(), {"y": FRAME.income > 5e4}, {}, "all but settle the label"),
        (
            hr.LogisticRegression(class_weight="balanced"),
            {"y": FRAME.y > 1e6} | {f"x{k}": np.sin(k * k * ROWS) for k in range(1, 30)},
            {},
            "the square of the encoded columns",
        ),
    ],
)
def test_refusals_where_the_floor_binds(model, columns, roles, message):
    with pytest.raises(hr.PolicyError, match=message) as refusal:
        model.fit(sites_of(FRAME.assign(**columns), policy=hr.Policy()), "y", **roles)
    assert "7" not in str(refusal.value)


def test_a_fit_that_a_partners_column_saturates_is_refused():
    calls = FRAME.calls.rank() - 400
    frame = FRAME[["income"]].assign(calls=calls, y=(calls > 0) ^ calls.isin([-2, -1, 1, 2]))
    with pytest.raises(hr.PolicyError, match="would rest on fewer than 20 rows"):
        hr.LogisticRegression().fit(sites_of(frame, policy=hr.Policy()), "y")
    hr.LogisticRegression(C=1).fit(sites_of(frame, policy=hr.Policy()), "y")


def test_a_column_that_the_job_names_is_not_left_out():
    sites = with_partner_columns(flag=(ROWS < 7) * 1)
    with pytest.raises(hr.DataError, match="names 'flag' as categorical"):
        hr.LinearRegression(categorical_features=["flag"]).fit(sites, "y")


@pytest.mark.parametrize(("limit", "width"), [(5, 6), (6, 7)])
def test_too_many_columns_together(monkeypatch, limit, width):
    monkeypatch.setattr(job, "MAX_WIDTH", limit)
    with pytest.raises(hr.DataError, match=f"here are {width} or more"):
        hr.LinearRegression().fit(sites_of(FRAME), "y")


def test_a_policy_bounds_the_minimum():
    with pytest.raises(hr.PolicyError, match="min_leaf = 1"):
        hr.LinearRegression(min_samples_leaf=1).fit(sites_of(FRAME, policy=hr.Policy()), "y")


def test_scoring_with_few_partner_columns_needs_consent():
    frame, policy = FRAME[["income", "calls", "y"]], {"actions": ("train", "predict")}
    sites = sites_of(frame, policy=hr.Policy(**policy))
    model = hr.LinearRegression().fit(sites, "y")
    with pytest.raises(hr.PolicyError, match=r"'telco'.*allow_few_columns"):
        model.predict(sites)

    scores = model.predict(sites_of(frame, policy=hr.Policy(**policy, allow_few_columns=True)))
    rest = scores - model.summary(site="bank")["income"].coefficient * frame.income
    assert abs(np.corrcoef(rest, frame.calls)[0, 1]) > 0.999  # which is what the refusal prevents
    sites = sites_of(FRAME, policy=hr.Policy(**policy))
    assert hr.LinearRegression().fit(sites, "y").score(sites) > 0.2


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("Plan", {"widths": [4, 900]}),
        ("Plan", {"label_holder": 1}),
        ("Plan", {"task": "poisson"}),
        ("Dealt", {"share": array([[1], [2]], np.uint64)}),
        ("Conclude", {"name": "../elsewhere"}),
        ("Solution", {"coefficients": array([np.nan] * 4, float)}),
        ("Plan", {"n_terms": [4, 900]}),
        ("Solution", {"errors": array([1.0], float)}),
        ("Counts", {"counts": [9, 9]}),
    ],
)
def test_bad_field(kind, fields):
    def meddle(message):
        if message.is_to_site and message.kind == kind:
            message.rewrite(**fields)

    sites = sites_of(customers())
    with tapped(sites, meddle), pytest.raises(hr.ProtocolError):
        hr.LogisticRegression().fit(sites, "y")
