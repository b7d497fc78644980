"""A made-up table of repeated visits, with a label of every kind.

`python -m tests.classical.visits > visits.csv` writes it for tests/reference/inference.R.
"""

import sys

import numpy as np
import pandas as pd
from scipy.special import expit

import hedgerow as hr

COLUMNS = ["age", "smoker", "ward"]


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


def fit_visits(estimator, frame, label, columns=COLUMNS, policy=None, **roles):
    used = [*columns, label, *roles.values()]
    sites = hr.simulate([rows[used] for _, rows in frame.groupby("site")], policy=policy)
    return estimator.fit(sites, label, **roles)


if __name__ == "__main__":
    visits().to_csv(sys.stdout, index=False)
