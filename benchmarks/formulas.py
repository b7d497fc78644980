"""Formula fits beside pooled statsmodels and lifelines."""

import time
import warnings

import lifelines
import numpy as np
import pandas as pd
import statsmodels.formula.api as smf

import hedgerow as hr
from benchmarks.tools import side_by_side

TERMS = "bs(age, df=4) + sex * treated"
FITS = {
    "linear": (hr.LinearRegression, "cost", smf.ols),
    "logistic": (hr.LogisticRegression, "ill", smf.logit),
    "Poisson": (hr.PoissonRegressor, "visits", smf.poisson),
    "Cox": (hr.CoxRegression, "Surv(days, died)", None),
}


def table(n_rows):
    rng = np.random.default_rng(0)
    age, treated = rng.normal(60, 12, n_rows).clip(18, 100).round(), rng.integers(2, size=n_rows)
    sex = pd.Categorical.from_codes(rng.integers(2, size=n_rows), ["F", "M"])
    risk = np.sin((age - 60) / 12) - 0.6 * treated * (sex == "M")
    days = rng.exponential(1000 * np.exp(-risk))
    return pd.DataFrame(
        {
            "age": age,
            "sex": sex,
            "treated": treated,
            "cost": risk + rng.normal(size=n_rows),
            "ill": (rng.logistic(size=n_rows) < risk).astype(int),
            "visits": rng.poisson(np.exp(risk / 2)),
            "days": np.ceil(days).clip(max=1500),
            "died": (days < 1500).astype(int),
        }
    )


def speed(setting, n_rows=1_000_000):
    frame = table(n_rows)
    return [_row(name, *fit, frame) for name, fit in FITS.items()]


def _row(name, estimator, label, peer, frame):
    knots = []

    def ours():
        began = time.perf_counter()
        sites = hr.simulate([frame[at::3] for at in range(3)], policy=hr.Policy())
        model = estimator(formula=f"{label} ~ {TERMS}").fit(sites)
        knots[:] = next(iter(model.knots_.values()))[1:-1]
        figures = [(row.coefficient, row.standard_error) for row in model.summary().estimates[-3:]]
        return model.cost_ | _timed(began, figures)

    def theirs():  # whose boundary differs, which changes only the spline's own coefficients
        began, terms = time.perf_counter(), TERMS.replace("df=4", f"knots={knots}")
        if peer:
            fit = peer(f"{label} ~ {terms}", frame).fit(**{} if name == "linear" else {"disp": 0})
            figures = pd.concat([fit.params, fit.bse], axis=1)
        else:
            fit = lifelines.CoxPHFitter().fit(frame, "days", "died", formula=terms)
            figures = pd.concat([fit.params_, fit.standard_errors_], axis=1)
        return _timed(began, figures.loc[["sex[T.M]", "treated", "sex[T.M]:treated"]])

    with warnings.catch_warnings(action="ignore"):
        mine, other = side_by_side([ours, theirs])
    gaps = (np.abs(mine["figures"] - other["figures"]) / other["figures"][:, 1:]).max(axis=0)
    return {
        "Model": name,
        "Round trips": mine["rounds"],
        "Hedgerow, three sites": f"{mine['seconds']:.2f} s",
        "Pooled": f"{other['seconds']:.2f} s",
        "Estimates, in errors": f"{gaps[0]:.0e}",
        "Errors, relative": f"{gaps[1]:.0e}",
    }


def _timed(began, figures):
    return {"seconds": time.perf_counter() - began, "figures": np.array(figures)}
