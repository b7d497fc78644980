"""Seeded cohorts for the survival tests. `tests/reference/survival_tests.R` has R's figures."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from tests.classical.cohorts import trial

FORMS = ["exact", "days", "visits", "mixed", "entry"]


def cohort(form, n=900, seed=0, **options):
    """A `trial` with a `ward` of three levels, a `site`, and a `cause` of each event: 1, 2 or 0."""
    frame, rng = trial(form, n, seed, **options), np.random.default_rng([seed, 1])
    is_first = rng.random(len(frame)) < np.where(frame.treated, 0.45, 0.7)
    return frame.assign(
        ward=rng.choice(["east", "north", "west"], len(frame)),
        cause=frame.event * (2 - is_first),
        site=np.arange(len(frame)) % 3,
    )


def crossing(n=900, seed=0):
    """The hazard of the treated rises, and that of the others falls."""
    frame = cohort("exact", n, seed)
    return frame.assign(y=frame.y ** np.where(frame.treated, 0.8, 1.2))


def cohorts():
    return {form: cohort(form) for form in FORMS} | {
        "crossing": crossing(),
        "small": cohort("exact", 240, 1),
    }


if __name__ == "__main__":
    pd.concat(cohorts(), names=["cohort"]).to_csv(Path(sys.argv[1]), float_format="%.17g")
