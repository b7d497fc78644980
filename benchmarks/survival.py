"""Cox regression and Kaplan-Meier curves beside lifelines, on the untouched times."""

import warnings
from functools import partial

import numpy as np
from lifelines import CoxPHFitter, KaplanMeierFitter

import hedgerow as hr
from tests.classical.cohorts import FORMS, late_treatment, real, roles, trial, two_peaks

COHORTS = ["flchain", "flchain by age", "flchain in whole years", "gbsg2", "dd", "recur", "lung"]
# In each, `treated` has no effect, and any `x` has a log hazard ratio of 0.5.
DESIGNS = {
    "Treatment commoner later": late_treatment,
    "Few events, falling hazard": partial(trial, "exact", 100, effect=0, shape=0.7, end=1.6),
    "Two peaks": partial(two_peaks, 300, effect=0),
    "Visits mixed with exact times": partial(trial, "mixed", 400, effect=0),
    "Late entry": partial(trial, "entry", 400, effect=0),
}


def sites_of(frame):
    parts = [frame.iloc[k::3] for k in range(3)]
    return hr.simulate(parts, policy=hr.Policy(actions=("train", "stats")))


def cox(frame, data):
    with warnings.catch_warnings(action="ignore"):
        weight = "w" if "w" in frame else None
        return hr.CoxRegression(errors="model").fit(data, "y", **roles(frame), sample_weight=weight)


def agreement(_setting):
    by_age, small, rng = real("flchain by age"), real("gbsg2"), np.random.default_rng(0)
    cohorts = {name: [real(name)] for name in COHORTS} | {
        "flchain by age, in ninths": [by_age.iloc[k::9] for k in range(9)],
        "gbsg2 with weights": [small.assign(w=rng.lognormal(size=len(small))) for _ in range(9)],
    }
    rows = []
    for name, frames in cohorts.items():
        exchanges, gap, widening = np.max(list(map(_cox_gaps, frames)), axis=0)
        rows.append(
            {
                "Cohort": name,
                "Events": f"{np.mean([each.event.sum() for each in frames]):,.0f}",
                "Exchanges": int(exchanges),
                "Coefficients": f"{gap:.3f}",
                "Standard errors": f"{widening:.2%}",
            }
        )
    return rows


def _cox_gaps(frame):
    model, weight = cox(frame, sites_of(frame)), ["w"] * ("w" in frame)
    ours = [each for each in model.summary().estimates if each.standard_error]
    kept = frame[["y", *roles(frame).values(), *weight, *(each.term for each in ours)]]
    columns = {"entry_col": roles(frame).get("entry"), "weights_col": "w" if weight else None}
    with warnings.catch_warnings(action="ignore"):
        # With its usual steps, lifelines stops far from the optimum on one of the ninths.
        found = CoxPHFitter().fit(kept, "y", "event", fit_options={"step_size": 0.3}, **columns)
    errors = found.standard_errors_
    gaps = ([each.coefficient for each in ours] - found.params_) / errors
    widening = [each.standard_error for each in ours] / errors - 1
    return model.cost_["rounds"], gaps.abs().max(), widening.abs().max()


def trials(_setting, repeats=1000):
    """Exact Cox is Hedgerow's own on the pooled rows, which the tests hold to lifelines. One
    simulated site gives the same fit as several, and is quicker."""
    rows = []
    for name, design in DESIGNS.items():
        results = []
        for seed in range(repeats):
            frame = design(seed=seed)
            if frame.event.sum() < 20:
                continue
            ours, exact = (cox(frame, data).summary() for data in (hr.simulate([frame]), frame))
            term, truth = ("x", 0.5) if "x" in frame else ("treated", 0)
            gap = (ours[term].coefficient - exact[term].coefficient) / exact[term].standard_error
            rejects = [each["treated"].p_value < 0.05 for each in (ours, exact)]
            covers = [each[term].low < truth < each[term].high for each in (ours, exact)]
            results.append((frame.event.sum(), abs(gap), *rejects, *covers))
        events, gap, *shares = np.mean(results, axis=0)
        rows.append(
            {
                "Design": name,
                "Trials": f"{len(results):,}",
                "Events": f"{events:.0f}",
                "Mean gap": f"{gap:.3f}",
                "Rejects a true null": "{:.1%} ({:.1%})".format(*shares[:2]),
                "95% interval covers": "{:.1%} ({:.1%})".format(*shares[2:]),
            }
        )
    return rows


def curves(_setting, repeats=5):
    made = {
        f"{n:,} made-up patients": [
            trial(form, n, seed, end=end)
            for form in FORMS
            for end in (1, 4, 50)
            for seed in range(repeats)
        ]
        for n in (65, 300, 3000)
    }
    rows = []
    for name, frames in (made | {"The real cohorts": list(map(real, COHORTS))}).items():
        gaps = [_curve_gaps(frame) for frame in frames if frame.event.sum() >= 20]
        rows.append(
            {
                "Data": name,
                "Curves": len(gaps),
                "Printed times": f"{sum(map(len, gaps)):,}",
                "Largest gap": f"{max(map(max, gaps)):.3f}",
            }
        )
    return rows


def _curve_gaps(frame):
    with warnings.catch_warnings(action="ignore"):
        curve = hr.kaplan_meier(sites_of(frame), "y", **roles(frame))
        found = KaplanMeierFitter().fit(frame.y, frame.event, entry=frame.get("entry"))
    exact, table = found.survival_function_.iloc[:, 0], found.event_table
    at_risk = table.at_risk - table.entrance * (table.index > table.index[0])
    variances = (table.observed / at_risk / (at_risk - table.observed)).fillna(0).cumsum()
    places = exact.index.searchsorted(curve.time, "right") - 1
    errors = (exact * np.sqrt(variances)).fillna(0).to_numpy()[places]
    return np.abs(curve.survival - exact.to_numpy()[places]) / (errors + 1e-12)
