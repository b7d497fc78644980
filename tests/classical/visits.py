"""A made-up table of repeated visits, with a label of every kind.

`python -m tests.classical.visits > visits.csv` writes it for tests/reference/inference.R.
"""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import hedgerow as hr

COLUMNS = ["age", "smoker", "ward"]
CONTRAST = "10*age + ward=north - ward=west"
MODELS = {  # the estimator, its label and its other roles
    "linear": (hr.LinearRegression, "amount", {}),
    "logistic": (hr.LogisticRegression, "case", {}),
    "poisson": (hr.PoissonRegressor, "count", {"offset": "exposure"}),
    "gamma": (hr.GammaRegressor, "cost", {}),
    "negative_binomial": (hr.NegativeBinomialRegressor, "count", {"offset": "exposure"}),
    "cox": (hr.CoxRegression, "days", {"event": "event"}),
    "cox_tied": (hr.CoxRegression, "months", {"event": "event"}),
    "cox_late": (hr.CoxRegression, "days", {"event": "event", "entry": "entry"}),
    "cox_stratified": (partial(hr.CoxRegression, stratify=True), "months", {"event": "event"}),
}
KINDS = {  # parameters, and roles
    "model": ({}, {}),
    "robust": ({"errors": "robust"}, {}),
    "clustered": ({}, {"person": "person"}),
    "weighted": ({}, {"sample_weight": "w"}),
    "reml": ({"random_intercept": True}, {}),
    "ml": ({"random_intercept": True}, {}),
}


def visits(n=1500, seed=0, n_sites=6, by_person=0.6, by_site=0.4):
    """Three rows a person, on average. People and sites have effects with these deviations."""
    rng = np.random.RandomState(seed)  # whose draws never change
    person = rng.randint(n // 3, size=n)
    site = np.minimum(*rng.randint(n_sites, size=(2, n // 3)))[person]
    age, smoker = rng.normal(60, 10, n // 3)[person].round(), (rng.rand(n // 3) < 0.3)[person]
    ward = rng.choice(3, n, p=[0.5, 0.3, 0.2])
    risk = (age - 60) / 30 + smoker / 2 + (ward == 1) / 4
    risk += by_person * rng.normal(size=n // 3)[person] + by_site * rng.normal(size=n_sites)[site]
    time, end = rng.weibull(1.5, n) * 50 * np.exp(-risk / 1.5), rng.uniform(5, 120, n)
    exposure, days = np.log(rng.uniform(0.5, 2, n)), np.minimum(time, end)
    return pd.DataFrame(
        {
            "site": site,
            "person": person,
            "age": age,
            "smoker": smoker * 1,
            "ward": np.array(["east", "north", "west"])[ward],
            "w": rng.uniform(0.5, 3, n),
            "exposure": exposure,
            "amount": 100 + 20 * (risk + rng.normal(size=n) * (1 + smoker)),
            "case": (rng.rand(n) < expit(risk - 0.5)) * 1,
            "count": rng.poisson(np.exp(risk + exposure) * rng.gamma(3, 1 / 3, n)),
            "cost": rng.gamma(4, 50 * np.exp(risk)),
            "days": days,
            "months": np.ceil(days / 10),
            "event": (time <= end) * 1,
            "entry": days * rng.uniform(0, 0.5, n) * (rng.rand(n) < 0.3),
        }
    )


def reference():
    """R's figures on `visits()`, by a model and a kind, such as "gamma robust"."""
    return json.loads((Path(__file__).parents[1] / "reference" / "inference.json").read_text())


def fit_visits(name, frame, columns=COLUMNS, policy=None, **parameters):
    model, kind = name.split()
    (estimator, label, roles), (usual, more) = MODELS[model], KINDS[kind]
    usual = usual | {"reml": False} if name == "linear ml" else usual
    used = [*columns, label, *roles.values(), *more.values()]
    sites = hr.simulate([rows[used] for _, rows in frame.groupby("site")], policy=policy)
    return estimator(**usual | parameters).fit(sites, label, **roles, **more)


def gaps_from(figures, model):
    """The largest of the coefficients' in standard errors, and then the relative ones of the
    errors, of `CONTRAST`'s error and of the Wald statistic for the ward."""
    summary = model.summary()
    found, errors = np.transpose([(e.coefficient, e.standard_error) for e in summary.estimates])
    (contrast,), (test,) = summary.contrasts, summary.tests
    squares = test.statistic * (2 if model.model_.head.inference.degrees_of_freedom else 1)
    moves = np.append(found, contrast.coefficient) - [
        *figures["coefficients"],
        figures["contrast"][0],
    ]
    return np.abs(
        [
            np.abs(moves / np.append(errors, contrast.standard_error)).max(),
            np.abs(errors / figures["errors"] - 1).max(),
            contrast.standard_error / figures["contrast"][1] - 1,
            squares / figures["wald"] - 1,
        ]
    )


if __name__ == "__main__":
    visits().to_csv(sys.stdout, index=False)
