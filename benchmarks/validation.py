"""Validation beside scikit-learn, statsmodels and DeLong's interval, and its coverage."""

import time
import warnings
from collections import defaultdict

import numpy as np
import pandas as pd
from msgspec.structs import replace
from scipy.special import expit
from sklearn.calibration import calibration_curve

import hedgerow as hr
from benchmarks.tools import side_by_side
from hedgerow.models.losses import Logistic, Poisson, Squared
from hedgerow.models.meta_analysis import pool
from hedgerow.models.metrics import ProportionalHazards
from hedgerow.models.validation import validate
from tests.validation.oracles import POLICY, cohort, departures, fitted, hospitals, pooled_figures

REAL = {  # the label, the groups, and columns that give the label away
    "heart_disease": ("disease", "sex", ["num"]),
    "credit_default": ("default_payment_next_month", "sex", ["ID"]),
    "adult": ("income", "sex", []),
}


def agreement(setting):
    rows = []
    for name, (label, by, leaks) in REAL.items():
        frame = pd.read_parquet(setting.shared / "data" / f"{name}.parquet").drop(columns=leaks)
        frame = frame.rename(columns=str.lower)
        model, test = hr.BoostingClassifier(40, max_depth=3).fit(frame[::2], label), frame[1::2]
        with warnings.catch_warnings(action="ignore"):
            sites = hospitals(
                test,
                model,
                replace(POLICY, min_leaf=10 + 10 * (len(test) > 1000)),
                label=label,
                groups=[by],
            )
            result = model.validate(sites, by=by)
        found = defaultdict(list)
        for group in [None, *result.groups]:
            own = (
                test
                if group is None
                else test[test[by].astype(str).str.removesuffix(".0") == group]
            )
            expected = pooled_figures(
                1 * (own[label] == model.classes_[1]), model.predict_proba(own)[:, 1]
            )
            for metric, pair in departures(result, expected, group).items():
                found[metric == "auc"].append(pair)
        (auc, auc_error), (other, error) = (np.max(found[key], axis=0) for key in (True, False))
        rows.append(
            {
                "Table": name,
                "Rows": f"{len(test):,}",
                "AUC": f"{auc:.3f}",
                "Its error": f"{auc_error:.1%}",
                "Other estimates": f"{other:.3f}",
                "Their errors": f"{error:.1%}",
            }
        )
    return rows


def _draw(kind, n, rng):
    """Labels and scores of a model that is somewhat off."""
    scores = rng.normal(size=n)
    truth = 0.8 * scores - 0.3
    if kind == "Two classes":
        return Logistic(), 1.0 * (rng.random(n) < expit(truth - 0.7)), scores[None] - 1
    if kind == "Amounts":
        return Squared(), truth + rng.normal(size=n) * np.exp(scores / 4), scores[None]
    if kind == "Overdispersed counts":
        return (
            Poisson(),
            1.0 * rng.poisson(np.exp(truth / 2) * rng.gamma(3, 1 / 3, n)),
            scores[None] / 2,
        )
    times, ends = rng.exponential(np.exp(-truth)), rng.exponential(2, n)
    return (
        ProportionalHazards(),
        np.column_stack([np.minimum(times, ends), times < ends]),
        scores[None],
    )


def coverage(_setting, n_trials=2000, n_federated=600):
    rng, held = np.random.default_rng(0), defaultdict(lambda: defaultdict(list))

    def record(design, figures, truth):
        for f in figures:
            if f.low is not None:
                held[design][f.metric].append(f.low <= truth.get(f.metric, 0) <= f.high)

    for kind in ["Two classes", "Amounts", "Overdispersed counts", "Survival"]:
        truth = validate(*_draw(kind, 1_000_000, rng)).metrics()
        for _ in range(n_trials):
            record(kind, validate(*_draw(kind, 1000, rng)).figures, truth)
    model = fitted()
    truth = model.evaluate(cohort(1_000_000, 10**6, -1, 0.8))
    for seed in range(n_federated):
        with warnings.catch_warnings(action="ignore"):
            result = model.validate(hospitals(cohort(1000, seed, -1, 0.8), model), by="sex")
        record("Two classes, three sites", [f for f in result.figures if not f.group], truth)
        record("The same, in a group", [f for f in result.figures if f.group == "f"], truth)
        record("The same, a gap", result.gaps, {})
    for _ in range(n_trials):
        errors = rng.uniform(0.1, 0.2, 8)
        found = pool(rng.normal(0, np.hypot(errors, 0.3)), errors)
        held["Eight sites, pooled"]["mean"].append(found.low <= 0 <= found.high)
        new = rng.normal(0, 0.3)
        held["Eight sites, pooled"]["new site"].append(
            found.prediction_low <= new <= found.prediction_high
        )
    return [
        {
            "Design": design,
            "Trials": f"{len(next(iter(metrics.values()))):,}",
            "Coverage": ", ".join(f"`{name}` {np.mean(x):.1%}" for name, x in metrics.items()),
        }
        for design, metrics in held.items()
    ]


def speed(_setting, n_rows=1_000_000):
    frame, model = cohort(n_rows, 0, -1, 0.8), fitted()
    sites = hospitals(frame, model, replace(POLICY, max_fits=10**6))

    def pooled(by):
        risks = frame.assign(risk=model.predict_proba(frame)[:, 1])
        for _, rows in [(None, risks), *(risks.groupby(by) if by else ())]:
            pooled_figures(rows.y, rows.risk.to_numpy())
            calibration_curve(rows.y, rows.risk, n_bins=10, strategy="quantile")

    def timed(work):
        began, cpu = time.perf_counter(), time.process_time()
        with warnings.catch_warnings(action="ignore"):
            work()
        return {"seconds": time.perf_counter() - began, "cpu": time.process_time() - cpu}

    rows = []
    for by in (None, "sex"):
        runs = (lambda by=by: model.validate(sites, by=by)), (lambda by=by: pooled(by))
        ours, theirs = side_by_side([lambda run=run: timed(run) for run in runs])
        rows.append(
            {
                "Job": "Overall and by two groups" if by else "Overall",
                "Hedgerow, 3 sites": f"{ours['seconds']:.2f} s ({ours['cpu']:.2f} CPU-s)",
                "Pooled tools": f"{theirs['seconds']:.2f} s ({theirs['cpu']:.2f} CPU-s)",
            }
        )
    return rows
