"""Made-up cohorts, and what the pooled tools make of them."""

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy.special import expit, logit
from scipy.stats import rankdata
from sklearn.metrics import brier_score_loss, roc_auc_score

import hedgerow as hr

POLICY = hr.Policy(actions=("train", "evaluate"), allow_site_folds=True)


def cohort(n, seed=0, shift=0.0, slope=1.0):
    """`y` has the log-odds `shift + slope * (a + b / 2)`. `sex` and `ward` are groups."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"a": rng.normal(size=n), "b": rng.normal(size=n)})
    frame["y"] = (rng.random(n) < expit(shift + slope * (frame.a + frame.b / 2))) * 1
    frame["sex"] = rng.choice(["f", "m"], n, p=[0.4, 0.6])
    return frame.assign(ward=rng.choice(["east", "north", "west"], n, p=[0.6, 0.25, 0.15]))


def fitted(model=None):
    return (model or hr.LogisticRegression()).fit(cohort(800, 99)[["a", "b", "y"]], "y")


def hospitals(frame, model=(), policy=POLICY, **study):
    study = hr.Study.of({"label": "y", "groups": ["sex"]} | study)
    parts = [frame.iloc[start::3] for start in range(3)]
    return hr.simulate(parts, study=study, policy=policy, models=model)


def placements(labels, scores):
    """DeLong's components for the cases and for the controls, from midranks."""
    cases, controls = scores[labels == 1], scores[labels == 0]
    ranks = rankdata(np.append(cases, controls))
    of_cases = (ranks[: len(cases)] - rankdata(cases)) / len(controls)
    return of_cases, 1 - (ranks[len(cases) :] - rankdata(controls)) / len(cases)


def delong_error(components):
    return np.sqrt(sum(each.var(ddof=1) / len(each) for each in components))


def pooled_figures(labels, chances):
    """Each metric's estimate and standard error."""
    labels, odds, family = np.asarray(labels), logit(chances), sm.families.Binomial()
    large = sm.GLM(labels, np.ones(len(odds)), family, offset=odds).fit()
    slope = sm.GLM(labels, sm.add_constant(odds), family).fit()
    ratio, squares = labels.sum() / chances.sum(), (labels - chances) ** 2
    return {
        "auc": (roc_auc_score(labels, chances), delong_error(placements(labels, chances))),
        "brier": (brier_score_loss(labels, chances), squares.std() / np.sqrt(len(odds))),
        "calibration_intercept": (large.params[0], large.bse[0]),
        "calibration_slope": (slope.params[1], slope.bse[1]),
        "observed_over_expected": (ratio, np.linalg.norm(labels - ratio * chances) / chances.sum()),
    }


def departures(result, expected, group=None):
    """By metric: the estimate's distance in standard errors, and the error's relative distance."""
    ours = {f.metric: f for f in result.figures if (f.group, f.outcome) == (group, None)}
    return {
        name: (abs(ours[name].estimate - value) / error, abs(ours[name].standard_error / error - 1))
        for name, (value, error) in expected.items()
    }


def assert_agrees(result, expected, group=None):
    for name, (distance, widening) in departures(result, expected, group).items():
        if name == "auc":  # the interval's ends, too
            assert distance + 1.96 * widening < 0.25
        else:
            assert distance < 0.01 and widening < 0.01, name
