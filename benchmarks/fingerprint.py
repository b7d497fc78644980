"""The job hash, result, rounds and bytes of seeded jobs, to show that a change keeps behaviour.

Record them before the change with `--out FILE`, and compare after it with `--against FILE`. Keys,
masks and noise are seeded here, so the figures repeat on one machine with one set of libraries.
"""

import argparse
import hashlib
import json
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import msgspec
import numpy as np

import hedgerow as hr
from hedgerow.federation.channel import SiteChannel
from hedgerow.models.metrics import NAMES
from hedgerow.protocols.horizontal.evaluation import evaluation_job
from hedgerow.runtime.coordinator import Federation
from hedgerow.runtime.messages import job_hash
from tests.helpers import LOSSES, estimator, patients
from tests.privacy.common import schema
from tests.randomness import seed_secrets
from tests.vertical.parties import tables

ROWS = 1500
POLICY = hr.Policy(
    actions=("train", "evaluate", "predict", "stats"), allow_few_trees=True, allow_few_columns=True
)
JOBS: dict[str, Callable[[], object]] = {}


def horizontal(frame, **rules):
    return hr.simulate([frame.iloc[site::3] for site in range(3)], **rules)


def outputs(model, rows):
    found = model.predict_proba(rows) if hasattr(model, "classes_") else model.predict(rows)
    return np.asarray(found, float).tolist()


def train(model, loss, rules, **roles):
    frame = patients(loss, ROWS).assign(w=lambda rows: 1 + rows.index % 3)
    roles |= {"event": "event"} if loss == "aft" else {}
    roles |= {} if "sample_weight" in roles else {"drop": "w"}
    sites = horizontal(frame, **rules)
    if isinstance(model, hr.KMeans | hr.MiniBatchKMeans):
        return outputs(model.fit(sites, drop=["y", "w"]), frame)
    model.fit(sites, "y", **roles)
    is_private = model.get_params().get("epsilon")
    metrics = None if is_private else sites.run(evaluation_job(model.model_)).result
    return outputs(model, frame), metrics


def train_vertical(model, loss, rules, n_sites=2):
    sites = hr.simulate(tables(patients(loss, ROWS), n_sites), id="id", **rules)
    model.fit(sites, "y")
    names = ("rows", "unmatched_rows", *NAMES)
    return outputs(model, sites), {k: v for k, v in model.evaluate(sites).items() if k in names}


def score_privately(model, loss):
    frame = patients(loss, 400)
    answers = hr.score_privately(model.fit(frame, "y"), frame[:20])
    found = answers.predictions if answers.probabilities is None else answers.probabilities
    return np.round(found, 5).tolist()


def add(name, run, model, loss="logistic", *, has_rules=True, **options):
    JOBS[name] = partial(run, model, loss, {}, **options)
    if has_rules:
        JOBS[f"{name} policy"] = partial(run, model, loss, {"policy": POLICY}, **options)


for loss in LOSSES:
    add(f"boosting {loss}", train, estimator(loss, 4, 4), loss)
add("boosting weights", train, estimator("logistic", class_weight="balanced"), sample_weight="w")
add("boosting sampled", train, estimator("logistic", subsample=0.6, max_features=0.6))
add("boosting stopping", train, estimator("logistic", 12, n_iter_no_change=2, learning_rate=1))
add("boosting monotone", train, estimator("logistic", monotonic_cst={"age": 1}, trees_per_round=2))
for strategy in ("bagging", "cyclic", "worst-first", "shared-leaves"):
    add(f"strategy {strategy}", train, estimator("logistic", 6, strategy=strategy), has_rules=False)
add("forest binary", train, hr.ForestClassifier(4))
add("forest multiclass", train, hr.ForestClassifier(4, criterion="entropy"), "softmax")
add("forest extra", train, hr.ForestRegressor(4, extra_trees=True), "squared_error")
add("forest tree", train, hr.TreeRegressor(criterion="poisson"), "poisson", sample_weight="w")
for combine in ("size", "score", "merge"):
    local = hr.ForestClassifier(4, max_depth=3, strategy="local", combine=combine)
    add(f"local {combine}", train, local, has_rules=False)

REGRESSIONS = {
    "logistic": hr.LogisticRegression,
    "squared_error": hr.LinearRegression,
    "poisson": hr.PoissonRegressor,
}
for loss, kind in REGRESSIONS.items():
    add(f"regression {loss}", train, kind(), loss)
    add(f"vertical-linear {loss}", train_vertical, kind(), loss, has_rules=loss == "logistic")
    add(f"dp linear {loss}", train, kind(epsilon=2, schema=schema(loss)), loss, has_rules=False)
add("regression softmax", train, hr.LogisticRegression(), "softmax", sample_weight="w")
add("regression l1", train, hr.LogisticRegression(C=0.1, l1_ratio=1.0))
add("regression cox", train, hr.CoxRegression(), "aft")
add("regression cox stratified", train, hr.CoxRegression(stratify=True), "aft", has_rules=False)
add("kmeans", train, hr.KMeans(3))
add("kmeans batches", train, hr.MiniBatchKMeans(3, max_iter=3))
add("svm linear", train, hr.LinearSVC())
add("svm rbf", train, hr.SVC(n_components=20))
add("svm regression", train, hr.SVR(n_components=20), "squared_error")
add("mlp", train, hr.MLPClassifier(4, max_iter=4, early_stopping=True))
add("mlp regression", train, hr.MLPRegressor(4, max_iter=3), "squared_error")

for loss in ("logistic", "softmax", "squared_error", "poisson"):
    private = estimator(loss, None, None, epsilon=2, schema=schema(loss))
    add(f"dp boosting {loss}", train, private, loss, has_rules=False)
    small = partial(estimator, loss, 3, max_bins=16)
    add(f"sealed {loss}", train_vertical, small(), loss, has_rules=loss == "logistic")
    add(
        f"buckets {loss}",
        train_vertical,
        small(protocol="buckets", epsilon=4),
        loss,
        has_rules=False,
    )
for kind in (hr.ForestClassifier, hr.TreeClassifier, hr.KMeans):
    add(f"dp {kind.__name__}", train, kind(epsilon=2, schema=schema()), has_rules=False)
sampled = estimator("logistic", 4, max_bins=16, subsample=0.7, n_iter_no_change=2)
add("sealed three sites", train_vertical, sampled, n_sites=3)
add("sealed forest", train_vertical, hr.ForestClassifier(3, max_depth=3, max_bins=16))
paillier = estimator("logistic", 2, 2, max_bins=8, protocol="secureboost")
add("secureboost", train_vertical, paillier, has_rules=False)

for loss in ("logistic", "softmax"):
    JOBS[f"private-scoring {loss}"] = partial(score_privately, estimator(loss), loss)
JOBS["private-scoring linear"] = partial(score_privately, hr.LogisticRegression(), "logistic")
for name, rules in {"": {}, " policy": {"policy": POLICY}}.items():
    JOBS[f"stats{name}"] = lambda rules=rules: hr.stats(horizontal(patients(n=ROWS), **rules))
    JOBS[f"kaplan-meier{name}"] = lambda rules=rules: hr.kaplan_meier(
        horizontal(patients("aft", ROWS), **rules), "y", "event", by="smoker"
    )
JOBS["dp stats"] = lambda: hr.stats(horizontal(patients(n=ROWS)), epsilon=2, schema=schema())


def digest(content):
    plain = msgspec.json.encode(content, enc_hook=lambda value: value.tolist())
    return hashlib.sha256(plain).hexdigest()[:16]


def seeded_mechanism(draw, *_space, scale):
    def release(values):
        random = np.random.default_rng(list(hashlib.sha256(values.tobytes()).digest()))
        return values + np.rint(getattr(random, draw)(0, scale, values.shape)).astype(np.int64)

    return release


def fingerprint(name):
    found = {"job": None, "model": None, "rounds": 0, "bytes": 0}

    def run(federation, job, run=Federation.run, **options):
        done = run(federation, job, **options)
        found["job"] = found["job"] or job_hash(job)[:16]
        if hasattr(done.result, "digest"):
            found["model"] = found["model"] or done.result.digest()[:16]
        found["rounds"] += done.rounds
        found["bytes"] += done.bytes_sent
        return done

    seed_secrets(name)
    with (
        patch.object(Federation, "run", run),
        # Otherwise the names of messages would reach every key.
        patch.object(SiteChannel, "heard", bytes(32)),
        # A label holder's own model is a pooled job, and sends nothing.
        patch("hedgerow.runtime.own_model.fit_own_model", return_value=msgspec.UNSET),
        patch("opendp.measurements.make_gaussian", partial(seeded_mechanism, "normal")),
        patch("opendp.measurements.make_laplace", partial(seeded_mechanism, "laplace")),
        warnings.catch_warnings(action="ignore"),
    ):
        result = digest(JOBS[name]())
    return found | {"result": result}


def differences(old, new):
    changed = [part for part in ("job", "model", "result") if old[part] != new[part]]
    grown = [part for part in ("rounds", "bytes") if new[part] > old[part]]
    return [f"{part} {old[part]} -> {new[part]}" for part in changed + grown]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the jobs with one of these in their names")
    parser.add_argument("--list", action="store_true", help="name the jobs")
    parser.add_argument("--out", type=Path, help="record the figures in this file")
    parser.add_argument("--against", type=Path, help="compare with the figures in this file")
    options = parser.parse_args()
    names = [n for n in JOBS if not options.words or any(word in n for word in options.words)]
    if options.list:
        return print(*names, sep="\n")
    old = json.loads(options.against.read_text()) if options.against else {}
    new, n_changed = {}, 0
    for name in names:
        new[name] = fingerprint(name)
        changes = differences(old[name], new[name]) if name in old else None
        n_changed += bool(changes)
        print(f"{name}: {new[name] if changes is None else '; '.join(changes) or 'kept'}")
    if options.out:
        options.out.write_text(json.dumps(new, indent=1))
    sys.exit(bool(n_changed))


if __name__ == "__main__":
    main()
