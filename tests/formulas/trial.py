"""A made-up trial. Run as a module, it prints the table that tests/reference/formulas.R reads."""

import numpy as np
import pandas as pd

import hedgerow as hr


def trial(n=1500, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.normal(60, 12, n).round(),
            "bmi": rng.lognormal(3.2, 0.15, n).round(2),
            "sex": rng.choice(["F", "M"], n),
            "treated": rng.integers(2, size=n),
            "stage": rng.choice(["I", "II", "III"], n),
            "grade": rng.choice([2, 10, 30], n),
            "smoker": rng.random(n) < 0.4,
            "years": rng.uniform(0.5, 4, n).round(3),
        }
    )
    risk = np.sin((frame.age - 60) / 12) - 0.6 * frame.treated * (frame.sex == "M")
    risk += 0.3 * (frame.stage == "III")
    entry, time = rng.uniform(0, 2, n), rng.exponential(10 * np.exp(-risk))
    return frame.assign(
        y=(rng.logistic(size=n) < risk).astype(int),
        cost=np.exp(5 + risk / 2 + rng.normal(0, 0.4, n)).round(2),
        visits=rng.poisson(frame.years * np.exp(risk / 2)),
        entry=entry.round(4),
        time=(entry + 0.001 + time.clip(max=15)).round(4),
        died=(time < 15).astype(int),
    )


def hospitals(frame, **policy):
    """Three sites, under the default policy except for what is given."""
    tables = {name: frame[at::3] for at, name in enumerate(["hull", "leeds", "york"])}
    return hr.simulate(tables, policy=hr.Policy(**policy))


if __name__ == "__main__":
    print(trial().to_csv(index=False))
