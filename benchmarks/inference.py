"""Robust errors, two families and a random intercept: beside R, in simulation, and for speed."""

import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import special, stats

import hedgerow as hr
from tests.classical.visits import CONTRAST, fit_visits, gaps_from, reference, visits

# The estimator, its kind of label, and its other roles.
ANALYSES = {
    "Linear, robust": (partial(hr.LinearRegression, errors="robust"), "amount", {}),
    "Logistic, weighted": (hr.LogisticRegression, "case", {"sample_weight": "w"}),
    "Logistic, clustered": (hr.LogisticRegression, "case", {"person": "person"}),
    "Negative binomial": (hr.NegativeBinomialRegressor, "count", {}),
    "Gamma": (hr.GammaRegressor, "cost", {}),
    "Cox, clustered": (hr.CoxRegression, "days", {"event": "event", "person": "person"}),
    "Linear, random intercept": (partial(hr.LinearRegression, random_intercept=True), "level", {}),
    "Logistic, random intercept": (
        partial(hr.LogisticRegression, random_intercept=True),
        "ill",
        {},
    ),
}


def agreement(_setting):
    frame, worst = visits(), {}
    for name, figures in reference().items():
        if " " in name:
            with warnings.catch_warnings(action="ignore"):
                asked = {"contrasts": CONTRAST, "test_terms": "ward"}
                model = fit_visits(name, frame, policy=hr.Policy(allow_site_folds=True), **asked)
            aic = model.summary().aic
            gaps = [
                *gaps_from(figures, model),
                abs(aic - figures["aic"]) if "aic" in figures else 0,
            ]
            title = name.split()[0].replace("_", ", " if "cox" in name else " ")
            title += ", random intercept" * name.endswith("ml")
            worst[title] = np.maximum(worst.get(title, 0), gaps)
    return [
        {"Model": title.capitalize(), "Estimates": f"{gaps[0]:.0e}"}
        | {key: f"{gaps[at]:.2%}" for at, key in enumerate(["Errors", "Contrast", "Wald"], 1)}
        | {"AIC": f"{gaps[4]:.2f}"}
        for title, gaps in worst.items()
    ]


def _table(rng, n_rows, width, label, is_clustered):
    """Five rows a person. Half the columns are the person's. Every slope is 0.1, whether or not
    a person's outcomes are correlated, since a copula correlates them."""
    person = np.arange(n_rows) // 5
    x, site = rng.normal(size=(n_rows, width)), person % 3
    x[:, ::2] = x[person * 5, ::2]
    z, score = rng.normal(size=n_rows), x.sum(axis=1) / 10
    z = (z + rng.normal(size=n_rows)[person]) / np.sqrt(2) if is_clustered else z
    u, shifted = special.ndtr(z), score + rng.normal(0, 0.5, 3)[site]
    labels = {
        "amount": lambda: score + z * (0.5 + np.abs(x[:, 1])),
        "case": lambda: (u < special.expit(score - 0.5)) * 1,
        "count": lambda: rng.poisson(np.exp(score + 1) * rng.gamma(2, 0.5, n_rows)),
        "cost": lambda: rng.gamma(3, np.exp(score)),
        "days": lambda: np.minimum(stats.expon.ppf(u) * np.exp(-score), 1.5),
        "level": lambda: shifted + z,
        "ill": lambda: (u < special.expit(shifted)) * 1,
    }
    frame = pd.DataFrame(x, columns=[f"x{k}" for k in range(width)])
    frame = frame.assign(
        site=site, person=person, w=rng.lognormal(0, 0.5, n_rows), y=labels[label]()
    )
    return frame.assign(event=frame.y < 1.5)


def _sites(frame, roles):
    used = [*frame.filter(like="x"), "y", *roles.values()]
    return [rows[used] for _, rows in frame.groupby("site")]


def coverage(_setting, n_fits=30, n_rows=4000, width=30, titles=ANALYSES):
    rows, rng = [], np.random.default_rng(0)
    names = [f"x{k}" for k in range(width)]
    contrasts = [{a: 1, b: -1} for a, b in zip(names[::2], names[1::2], strict=True)]
    for title in titles:
        (estimator, label, roles), held = ANALYSES[title], []
        for _ in range(n_fits):
            sites = hr.simulate(_sites(_table(rng, n_rows, width, label, "person" in roles), roles))
            with warnings.catch_warnings(action="ignore"):
                summary = estimator(contrasts=contrasts).fit(sites, "y", **roles).summary()
            held += [summary[name].low < 0.1 < summary[name].high for name in names]
            held += [each.low < 0 < each.high for each in summary.contrasts]
        rows.append({"Analysis": title, "Coverage": f"{np.mean(held):.1%}"})
    return rows


def _peers(frame):
    from lifelines import CoxPHFitter

    x, y = sm.add_constant(frame.filter(like="x").to_numpy()), frame.y.to_numpy()
    person, site, families = frame.person.to_numpy(), frame.site.to_numpy(), sm.families
    mixed = partial(sm.BinomialBayesMixedGLM, y, x, np.eye(3)[site], np.zeros(3, int))
    return {
        "Linear, robust": ("OLS", lambda: sm.OLS(y, x).fit(cov_type="HC1").bse),
        "Logistic, weighted": (
            "GLM",
            lambda: sm.GLM(y, x, families.Binomial(), var_weights=frame.w).fit(cov_type="HC0").bse,
        ),
        "Logistic, clustered": (
            "Logit",
            lambda: sm.Logit(y, x).fit(disp=0, cov_type="cluster", cov_kwds={"groups": person}).bse,
        ),
        "Negative binomial": (
            "NegativeBinomial",
            lambda: sm.NegativeBinomial(y, x).fit(disp=0).bse,
        ),
        "Gamma": ("GLM", lambda: sm.GLM(y, x, families.Gamma(families.links.Log())).fit().bse),
        "Cox, clustered": (  # its robust errors take time that grows with the square of the rows
            "lifelines, not clustered",
            lambda: CoxPHFitter().fit(frame.filter(regex="^(x|y|event)"), "y", "event"),
        ),
        "Linear, random intercept": ("MixedLM", lambda: sm.MixedLM(y, x, site).fit().bse),
        "Logistic, random intercept": ("BinomialBayesMixedGLM", lambda: mixed().fit_map()),
    }


def speed(_setting, n_rows=1_000_000, width=20, titles=ANALYSES):
    def seconds(run):
        began = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):
            run()
        return time.perf_counter() - began

    def ours(parts, model, roles):
        return seconds(lambda: model.fit(hr.simulate(parts), "y", **roles).summary())

    rows, rng = [], np.random.default_rng(0)
    for title in titles:
        estimator, label, roles = ANALYSES[title]
        frame, model = _table(rng, n_rows, width, label, "person" in roles), estimator()
        if label == "days":
            frame["y"] = np.ceil(frame.y * 1000)
        ours(_sites(frame[:3000], roles), model, roles)  # which loads the kernels
        own, (peer, run) = ours(_sites(frame, roles), model, roles), _peers(frame)[title]
        rows.append(
            {"Analysis": title, "Exchanges": model.cost_["rounds"], "Seconds": f"{own:.2f}"}
            | {"Pooled peer": peer, "Its seconds": f"{seconds(run):.2f}"}
        )
    return rows
