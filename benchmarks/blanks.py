"""Blanks and propensity weights: the coverage of intervals, and speed beside pooled peers."""

import time
import warnings

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from statsmodels.imputation import mice

import hedgerow as hr
from tests.classical.registers import EFFECTS, STUDY, TERMS, register, sites_of, with_blanks

PROPENSITY = "treated ~ age + marker + smoker + ward"


def _row(title, estimates, truths):
    """Each list has a simulated table's estimates, in the order of `truths`."""
    low, middle, high, errors = np.array(
        [[(e.low, e.coefficient, e.high, e.standard_error) for e in each] for each in estimates],
        float,
    ).transpose(2, 0, 1)
    is_given = ~np.isnan(errors)
    covers = ((low < truths) & (truths < high))[is_given]
    biases = (middle - truths).mean(axis=0) / np.nanmean(errors, axis=0)
    return {
        "Analysis": title,
        "Intervals": f"{covers.size:,}",
        "Withheld": f"{(~is_given).sum():,}",
        "Cover": f"{covers.mean():.1%}",
        "Largest bias, in errors": f"{np.abs(biases).max():.2f}",
    }


def imputation_coverage(setting, tables=80, rows=600):
    """One table stands for the sites, since a regression does not depend on where its rows are."""
    estimators = {
        "amount": hr.LinearRegression(formula=f"amount ~ {TERMS}"),
        "case": hr.LogisticRegression(formula=f"case ~ {TERMS}"),
        "died": hr.CoxRegression(formula=f"Surv(days, died) ~ {TERMS}"),
    }
    found = []
    for outcome, estimator in estimators.items():
        estimator.set_params(blanks="impute", imputations=5)
        with warnings.catch_warnings(action="ignore"):
            frames = (with_blanks(register(rows, seed), outcome, seed) for seed in range(tables))
            summaries = [estimator.fit(frame).summary() for frame in frames]
        estimates = [[summary[term] for term in EFFECTS] for summary in summaries]
        found.append(_row(type(estimator).__name__, estimates, [*EFFECTS.values()]))
    return found


def weighting_coverage(setting, tables=250, rows=1000):
    """The effect on the amount is the same in everyone, and so under every estimand."""
    analyses = {
        (f"{estimand}, {title}", estimand, terms): []
        for title, terms in {"adjusted": TERMS, "treatment alone": "treated"}.items()
        for estimand in ("ate", "att", "overlap")
    }
    for seed in range(tables):
        with warnings.catch_warnings(action="ignore"):
            sites = hr.simulate([register(rows, seed)], study=STUDY)
            model = hr.LogisticRegression(formula=PROPENSITY).fit(sites)
            for (_, estimand, terms), found in analyses.items():
                options = {
                    "formula": f"amount ~ {terms}",
                    "propensity": model,
                    "estimand": estimand,
                }
                found.append([hr.LinearRegression(**options).fit(sites).summary()["treated"]])
    return [_row(title, found, [EFFECTS["treated"]]) for (title, *_), found in analyses.items()]


def _timed(analyses):
    rows = []
    for title, runs in analyses.items():
        seconds = []
        for run in runs:
            began = time.perf_counter()
            with warnings.catch_warnings(action="ignore"):
                run()
            seconds.append(time.perf_counter() - began)
        ours, theirs = (f"{each:.1f}" for each in seconds)
        rows.append({"Analysis": title, "Hedgerow, seconds": ours, "statsmodels, seconds": theirs})
    return rows


def blanks_speed(setting, rows=1_000_000, imputations=2):
    """statsmodels imputes only numbers, and here with one sweep between imputations, and ten
    before the first. So the ward has no blanks, and is given to it as two flags."""
    whole = register(rows)
    frame = with_blanks(whole, "amount").assign(ward=whole.ward)[["amount", *TERMS.split(" + ")]]
    flags, formula = pd.get_dummies(frame, drop_first=True, dtype=float), f"amount ~ {TERMS}"
    hr.LinearRegression(blanks="impute", imputations=2).fit(sites_of(frame[:2000]), "amount")

    def ours(**options):
        return lambda: hr.LinearRegression(formula=formula, **options).fit(sites_of(frame))

    def chained():
        terms = formula.replace("ward", "ward_north + ward_west")
        mice.MICE(terms, sm.OLS, mice.MICEData(flags), n_skip=0).fit(10, imputations)

    return _timed(
        {
            "Complete cases": (ours(), lambda: smf.ols(formula, frame).fit().bse),
            f"{imputations} imputations": (ours(blanks="impute", imputations=imputations), chained),
        }
    )


def weighting_speed(setting, rows=1_000_000):
    frame = register(rows)
    hr.LogisticRegression(formula=PROPENSITY).fit(sites_of(frame[:2000]))

    def ours():
        model = hr.LogisticRegression(formula=PROPENSITY).fit(sites := sites_of(frame))
        hr.LogisticRegression(formula="case ~ treated", propensity=model).fit(sites)

    def theirs():
        p = smf.logit(PROPENSITY, frame).fit(disp=False).predict()
        weights = 1 / np.where(frame.treated, p, 1 - p)
        family = sm.families.Binomial()
        smf.glm("case ~ treated", frame, family=family, var_weights=weights).fit(cov_type="HC0")

    return _timed({"Propensities, and a weighted logistic regression": (ours, theirs)})
