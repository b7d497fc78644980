"""Information values against pooled ones, and the coverage of the lift's interval."""

import time
import warnings

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import hedgerow as hr
from benchmarks.accuracy import datasets
from hedgerow.data.roles import Roles
from hedgerow.federation.floor import Floor
from hedgerow.models.validation import auc_gain
from hedgerow.models.vertical.label_led import TwoParty
from hedgerow.protocols.scoring.held_out import BandedTest
from hedgerow.protocols.vertical.screening import ScreeningJob
from tests.mpc.pair import run_pair, shared


def values(setting):
    rows = []
    for name, spec, _, train, _ in datasets(setting):
        if name not in ("adult", "credit_default", "give_me_some_credit"):
            continue
        label, table = spec["label"], train.reset_index(drop=True).rename_axis("key").reset_index()
        theirs = [column for column in train if column != label][1::2]
        both = {"bank": table.drop(columns=theirs), "partner": table[["key", *theirs]]}
        sites = hr.simulate(both, id="key", policy=hr.Policy())
        job = ScreeningJob(id_columns=("key",), roles=Roles(label=label), protocol=TwoParty())
        with warnings.catch_warnings(action="ignore"):
            with sites.observe("partner") as view:
                sites.run(job)
            began, run = time.process_time(), sites.run(job)
        seconds = time.process_time() - began
        own = dict(e.content for e in view if e.step == "own" and type(e.content) is tuple)
        labels = table[label].to_numpy()[own["rows"]]
        gaps = [
            abs(found.information_value - _pooled(own["bins"][found.column], labels))
            for found in run.result.columns
            if found.site == "partner"
        ]
        row = {"Data": name, "Rows": f"{len(table):,}", "Partner's columns": len(theirs)}
        cost = {"CPU s": f"{seconds:.1f}", "MB": f"{run.bytes_sent / 1e6:.0f}"}
        rows.append(row | {"Greatest gap": f"{max(gaps):.5f}"} | cost)
    return rows


def _pooled(bins, labels):
    counts = pd.crosstab(bins, labels).to_numpy().T
    (q, p), logs = counts / counts.sum(axis=1, keepdims=True), np.log(np.maximum(counts, 0.5))
    return (p - q) @ (logs[1] - logs[0])


def lift(setting, draws=100):
    return [
        _coverage(1000, 1, 0.5, draws),
        _coverage(1000, 1, 0.0, draws),
        _coverage(500, 4, 0.5, draws),
    ]


def _sample(rng, n_customers, most_loans, strength):
    """The joint score gives the partner's column the same weight, whatever it is worth."""
    sizes = rng.integers(1, most_loans + 1, n_customers)
    mine, theirs, luck = rng.normal(size=(3, n_customers)).repeat(sizes, axis=1)
    labels = mine + strength * theirs + luck + rng.normal(size=len(mine)) / 2 > 1.5
    return mine, mine + theirs / 2, labels, sizes


def _coverage(n_customers, most_loans, strength, draws):
    rng = np.random.default_rng(0)
    own, joint, labels, _ = _sample(rng, 1_000_000, most_loans, strength)
    truth = roc_auc_score(labels, joint) - roc_auc_score(labels, own)
    samples = [_sample(rng, n_customers, most_loans, strength) for _ in range(draws)]
    shares = [shared(np.rint(sample[1] * 2**20), rng) for sample in samples]

    def party(engine):
        found = []
        for (own, _, labels, sizes), scores in zip(samples, shares, strict=True):
            counted = np.isin(range(len(labels)), np.cumsum(sizes) - 1)
            flags = np.column_stack([counted, ~labels, labels]) & engine.is_leader
            test = BandedTest(engine, scores[engine.number], 20, flags, Floor(binds=True))
            found.append(test.lift(own * engine.is_leader, sizes)[1])
        return found

    banded = run_pair(party)[0]
    exact = [auc_gain(y, a, b, np.arange(len(sizes)).repeat(sizes)) for a, b, y, sizes in samples]
    return {
        "Customers": f"{n_customers:,}",
        "Loans each": "1" if most_loans == 1 else f"1 to {most_loans}",
        "True lift": f"{truth:+.4f}",
        "Mean estimate": f"{np.mean([figure.estimate for figure in banded]):+.4f}",
        **{
            title: f"{sum(figure.low <= truth <= figure.high for figure in figures)} of {draws}"
            for title, figures in [("Covers", banded), ("Exact covers", exact)]
        },
    }
