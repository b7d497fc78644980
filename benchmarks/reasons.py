"""What reasons cost and tell, and whether the joint model has anything to teach the own model."""

import time

import numpy as np
import pandas as pd
import xgboost
from sklearn.metrics import roc_auc_score

import hedgerow as hr
from benchmarks.accuracy import datasets
from benchmarks.vertical import v1_files
from hedgerow.data.encoding import encode_table
from hedgerow.data.read import read_table
from hedgerow.models.trees.shapley import Paths, joined

SETTINGS = {"n_estimators": 100, "max_depth": 5, "max_bins": 32}
UNLABELLED = 4_000


def transfer(setting, sizes=(500, 5_000), draws=2):
    """The label holder has every second column, and the partner 60% of its rows.

    Two-party training lets the label holder average the joint model over the partner's splits.
    It may also learn from the joint scores of other customers. Pooled training stands in for the
    protocol.
    """
    rows = []
    for name, spec, _, train, test in datasets(setting):
        if spec["task"] != "binary" or len(train) < 20_000 or name == "nyc_flights":
            continue
        label = spec["label"]
        own = [column for column in train if column != label][::2]
        for size in sizes:
            aucs = [
                _students(
                    train.sample(size + UNLABELLED, random_state=draw), test[:10_000], own, label
                )
                for draw in range(draws)
            ]
            means = {key: f"{np.mean([each[key] for each in aucs]):.4f}" for key in aucs[0]}
            rows.append({"Data": name, "Rows": f"{size:,}"} | means)
    return rows


def _students(train, test, own, label):
    def fit(table, depth=5, **roles):
        return hr.BoostingClassifier(**SETTINGS | {"max_depth": depth}).fit(table, label, **roles)

    train, others = train[:-UNLABELLED], train[-UNLABELLED:]
    joint = fit(train[: len(train) * 6 // 10])
    softly = [
        others.assign(**{label: name}, weight=chances)
        for name, chances in zip(joint.classes_, joint.predict_proba(others).T, strict=True)
    ]
    scored = pd.concat([train.assign(weight=1.0), *softly])[[*own, label, "weight"]]
    taught = [frame.assign(teacher=_averaged(joint.model_, frame, own)) for frame in (train, test)]
    alone = fit(train[[*own, label]]).decision_function(test)
    started = fit(taught[0][[*own, label, "teacher"]], offset="teacher")
    scores = {
        "Joint": joint.decision_function(test),
        "Own": alone,
        "Teacher": taught[1].teacher,
        "Boosted from the teacher": started.decision_function(taught[1]),
        "Mean of own and teacher": alone + taught[1].teacher,
        f"With {UNLABELLED:,} joint scores": fit(scored, sample_weight="weight").decision_function(
            test
        ),
        "Own, of depth 2": fit(train[[*own, label]], 2).decision_function(test),
    }
    return {key: roc_auc_score(test[label], score) for key, score in scores.items()}


def _averaged(model, frame, own):
    """The expected score, given only the `own` columns."""
    paths, columns = (
        Paths(model.trees, len(model.features)),
        encode_table(model.features, read_table(frame)),
    )
    is_own = np.isin(paths.players, [at for at, f in enumerate(model.features) if f.name in own])
    sizes, values = (
        joined([getattr(t, key) for t in model.trees], float) for key in ("rows", "value")
    )
    follows = paths.follows(columns, slice(0, len(frame)))
    chances = np.ones(follows.shape, np.float32)
    for node in np.flatnonzero(paths.parents >= 0):
        parent = paths.parents[node]
        chances[node] = chances[parent] * (
            follows[node] if is_own[node] else sizes[node] / sizes[parent]
        )
    return model.base[0] + values[paths.leaves] @ chances[paths.leaves]


def cost(setting, n_rows=1_000):
    """CPU time of all the parties together. The buckets protocol stands in for two-party training,
    whose models are scored in the same way."""
    files, tests = v1_files(setting, 5_000)
    train, new = ([pd.read_parquet(file) for file in each] for each in (files, tests))
    new = [table[:n_rows] for table in new]
    theirs = list(train[1].columns.drop("id"))
    groups = {f"group{at}": theirs[at::4] for at in range(4)}
    rows = []
    for name, options in {
        "Two parties": {"protocol": "buckets", "epsilon": 50},
        "Sealed": {},
    }.items():
        model = hr.BoostingClassifier(**SETTINGS, **options).fit(hr.simulate(train, id="id"), "y")
        for what, reasons, declared in (
            ("Scores", None, {}),
            ("Reasons", 1, {}),
            ("Reasons, four groups", 1, groups),
        ):
            sites = hr.simulate(new, id="id")
            study = {sites.names[1]: hr.Study(id="id", reasons=declared)} if declared else None
            hr.predict(model, hr.simulate([table[:1] for table in new], id="id"), reasons=reasons)
            sites = hr.simulate(new, id="id", study=study)
            seconds = _cpu_seconds(hr.predict, model, sites, reasons=reasons)
            rows.append(
                {"Model": name, "Gives": what, "CPU ms a row": f"{1e3 * seconds / n_rows:.2f}"}
            )
    opened, table = model.open(), new[0].merge(new[1])
    opened.export(setting.scratch / "reasons.json")
    booster = xgboost.Booster({"nthread": 1}, model_file=setting.scratch / "reasons.json")
    matrix = xgboost.DMatrix(opened.encode(table), feature_names=booster.feature_names)
    hr.explain(opened, table[:1])
    for name, seconds in {
        "Ordinary": _cpu_seconds(hr.explain, opened, table),
        "Ordinary, by XGBoost": _cpu_seconds(booster.predict, matrix, pred_contribs=True),
    }.items():
        rows.append(
            {"Model": name, "Gives": "Reasons", "CPU ms a row": f"{1e3 * seconds / n_rows:.2f}"}
        )
    return rows


def _cpu_seconds(function, *arguments, **options):
    began = time.process_time()
    function(*arguments, **options)
    return time.process_time() - began


def disclosure(setting):
    """The label holder knows the partner's cells for 1,000 of 4,000 people, and reads the rest."""
    table = pd.read_parquet(setting.shared / "data" / "adult.parquet")[:4_000].reset_index(
        names="id"
    )
    table.columns = table.columns.str.replace("-", "_")
    groups = {
        "household": ["marital_status", "age", "native_country", "race"],
        "work": ["occupation", "hours_per_week", "workclass"],
    }
    own = ["education_num", "capital_gain", "capital_loss", "fnlwgt"]
    tables = {
        "bank": table[["id", "income", *own]],
        "telco": table[["id", *groups["household"], *groups["work"]]],
    }
    model = hr.BoostingClassifier(20, max_depth=4, max_bins=32).fit(
        hr.simulate(tables, id="id"), "income"
    )
    study = {"telco": hr.Study(id="id", reasons=groups)}
    whole, grouped = (
        hr.explain(model, hr.simulate(tables, id="id", study=s)) for s in (None, study)
    )
    known = table[[*own, "income"]]
    scored = known.assign(score=whole.scores[:, 0])
    views = {
        "Its own columns and the label": known,
        "And the score": scored,
        "And reasons, the partner as a whole": scored.join(whole.to_frame().add_prefix("of ")),
        "And reasons, in two groups": scored.join(grouped.to_frame().add_prefix("of ")),
    }
    secrets = {
        "Married": table.marital_status.str.startswith("Married-civ"),
        "Under 30": table.age < 30,
        "Over 40 hours a week": table.hours_per_week > 40,
    }

    def auc(view, secret):
        reader = hr.BoostingClassifier(60, max_depth=4, min_samples_leaf=5).fit(
            view[:1_000], secret[:1_000]
        )
        return f"{roc_auc_score(secret[1_000:], reader.decision_function(view[1_000:])):.2f}"

    return [
        {"The label holder has": name} | {key: auc(view, secret) for key, secret in secrets.items()}
        for name, view in views.items()
    ]
