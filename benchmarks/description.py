"""Description and the survival tests: size, coverage, and speed beside the pooled tools."""

import time
import warnings

import numpy as np
import pandas as pd
from lifelines import AalenJohansenFitter, CoxPHFitter, KaplanMeierFitter
from lifelines.statistics import multivariate_logrank_test, proportional_hazard_test
from scipy.stats import chi2_contingency

import hedgerow as hr
from benchmarks.tools import side_by_side
from tests.stats.cohorts import cohort

POLICY = hr.Policy(actions=("train", "stats"), min_sites=1)


def one_site(frame):
    """It has the floor, the bands and the noise of several sites, and is quicker."""
    return hr.simulate([frame], policy=POLICY)


def description_trials(_setting, repeats=1000):
    def outcomes(seed):
        rng = np.random.default_rng(seed)
        x, noise = rng.normal(size=(2, 400))
        frame = pd.DataFrame({"x": x, "y": 0.5 * x + 0.75**0.5 * noise, "a": rng.random(400) < 0.5})
        sites = one_site(frame.assign(b=rng.integers(3, size=400), c=rng.random(400) < 0.12))
        pairs = (
            hr.correlations(sites, ["x", "y"], method=m).pairs[0] for m in ("pearson", "spearman")
        )
        truths = 0.5, 6 / np.pi * np.arcsin(0.25)
        return [
            *(hr.crosstab(sites, "a", other).test.p_value < 0.05 for other in "bc"),
            *(pair.low <= truth <= pair.high for pair, truth in zip(pairs, truths, strict=True)),
        ]

    titles = [
        "Chi-squared, 2 x 3, rejects a true null",
        "The same, 2 x 2 with cells near the floor",
        "Pearson's interval covers 0.5",
        "Spearman's interval covers 0.483",
    ]
    return _shares(titles, outcomes, repeats)


def survival_trials(_setting, repeats=600):
    def outcomes(seed):
        rng = np.random.default_rng(seed)
        times, ends = rng.exponential(size=400), rng.uniform(0, 3, 400)
        causes = (times <= ends) * (1 + (rng.random(400) < 0.4))
        sites = one_site({"y": np.minimum(times, ends), "cause": causes})
        curve = hr.cumulative_incidence(sites, "y", "cause")["2"]
        at = len(curve.time) // 2
        sites = one_site(cohort("exact", 400, seed)[["x", "treated", "ward", "y", "event"]])
        model = hr.CoxRegression(test_hazards=True).fit(sites, "y", event="event", drop="ward")
        tests = hr.log_rank(sites, "y", "event", "ward"), *model.summary().hazards.values()
        covers = curve.low[at] <= 0.4 * (1 - np.exp(-curve.time[at])) <= curve.high[at]
        return [covers, *(test.p_value < 0.05 for test in tests)]

    titles = [
        "Cumulative incidence's interval covers, at its middle step",
        "Log-rank, of three groups, rejects a true null",
        *(
            f"Proportional hazards, {what}, rejects a true null"
            for what in ("of a number", "of a flag", "overall")
        ),
    ]
    return _shares(titles, outcomes, repeats)


def _shares(titles, outcomes, repeats):
    with warnings.catch_warnings(action="ignore"):
        shares = np.mean(list(map(outcomes, range(repeats))), axis=0)
    return [
        {"Of 400 rows": title, "Trials": f"{repeats:,}", "Share": f"{share:.1%}"}
        for title, share in zip(titles, shares, strict=True)
    ]


def description_speed(_setting, n_rows=1_000_000):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(n_rows, 10)), columns=[f"x{at}" for at in range(10)])
    frame["x0"] = frame.x0.mask(rng.random(n_rows) < 0.1)
    numbers = list(frame)
    for name, n_levels in [("arm", 2), ("ward", 5), ("stage", 4)]:
        frame[name] = rng.choice([f"{name}{at}" for at in range(n_levels)], n_rows)

    frame = frame.copy()  # column by column, as a file is read

    def table_one():
        groups = frame.groupby("arm")
        return groups[numbers].describe(), [
            groups[name].value_counts() for name in ("ward", "stage")
        ]

    return _timed(
        frame,
        {
            "Table 1, of 12 columns": (lambda s: hr.stats(s, by="arm"), "pandas", table_one),
            "Cross-tabulation and test": (
                lambda s: hr.crosstab(s, "ward", "arm"),
                "pandas, SciPy",
                lambda: chi2_contingency(pd.crosstab(frame.ward, frame.arm)),
            ),
        }
        | {
            f"{method.title()}, of 10 columns": (
                lambda s, method=method: hr.correlations(s, numbers, method=method),
                "pandas",
                lambda method=method: frame[numbers].corr(method),
            )
            for method in ("pearson", "spearman")
        },
    )


def survival_speed(_setting, n_rows=1_000_000):
    frame = cohort("exact", n_rows).drop(columns=["site", "ward"])

    def curves():
        for _, arm in frame.groupby("treated"):
            KaplanMeierFitter().fit(arm.y, arm.event)
        return multivariate_logrank_test(frame.y, frame.treated, frame.event)

    def hazards():
        rows = frame[::10].drop(columns="cause")
        return proportional_hazard_test(CoxPHFitter().fit(rows, "y", "event"), rows, "km")

    model = hr.CoxRegression(test_hazards=True)
    return _timed(
        frame,
        {
            "Two curves and the log-rank test": (
                lambda s: hr.kaplan_meier(s, "y", "event", by="treated"),
                "lifelines",
                curves,
            ),
            "Cumulative incidence": (
                lambda s: hr.cumulative_incidence(s, "y", "cause"),
                "lifelines, for one cause and with no interval",
                lambda: AalenJohansenFitter(calculate_variance=False).fit(frame.y, frame.cause, 1),
            ),
            "Cox and proportional hazards": (
                lambda s: model.fit(s, "y", event="event", drop="cause"),
                "lifelines, on a tenth of the rows",
                hazards,
            ),
        },
    )


def _timed(frame, analyses):
    """Both have their rows in memory. A peer that takes over five seconds runs once."""

    def timing(call, *arguments):
        began, cpu = time.perf_counter(), time.process_time()
        call(*arguments)
        return {"seconds": time.perf_counter() - began, "cpu": time.process_time() - cpu}

    sites, rows = hr.simulate([frame[k::3].copy() for k in range(3)], policy=POLICY), []
    with warnings.catch_warnings(action="ignore"):
        for name, (ours, peer, theirs) in analyses.items():
            (own,), other = side_by_side([lambda ours=ours: timing(ours, sites)]), timing(theirs)
            if other["seconds"] < 5:
                (other,) = side_by_side([lambda theirs=theirs: timing(theirs)])
            rows.append(
                {"Analysis": name, "Peer": peer}
                | {
                    f"{who}, seconds (CPU)": f"{run['seconds']:.2f} ({run['cpu']:.2f})"
                    for who, run in [("Hedgerow", own), ("Peer", other)]
                }
            )
    return rows
