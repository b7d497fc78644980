"""Scorecards on the two credit tables, beside optbinning's pooled one."""

from sklearn.metrics import log_loss, roc_auc_score

import hedgerow as hr
from benchmarks.accuracy import by_columns, datasets
from benchmarks.tools import ROOT, measure


def against_optbinning(setting):
    rows = []
    for name, spec, _, train, test in datasets(setting):
        if "credit" not in name:
            continue
        label, files = spec["label"], [setting.scratch / f"{n}.parquet" for n in "ab"]
        train.to_parquet(files[0]), test.to_parquet(files[1])
        script = ROOT / "benchmarks" / "optbinning_scorecard.py"
        peer = measure(setting.optbinning, script, *files, label)
        results = {"optbinning, pooled": (peer["risks"], peer["seconds"])}
        ways = {
            "Three sites with the same columns": (None, [train[i::3] for i in range(3)], test),
            "Two companies and a third party": ("sealed", train, by_columns(test, label, 2)),
            "Two companies alone": ("two-party", train, by_columns(test, label, 2)),
        }
        for way, (protocol, rows_in, new) in ways.items():
            sites = by_columns(rows_in, label, 2) if protocol else hr.simulate(rows_in)
            model = hr.ScorecardClassifier(protocol=protocol).fit(sites, label)
            results[way] = model.predict_proba(new)[:, 1], model.cost_["seconds"]
        rows += [
            {
                "Data": name,
                "Scorecard": way,
                "AUC": f"{roc_auc_score(test[label], risks):.4f}",
                "Log loss": f"{log_loss(test[label], risks):.4f}",
                "Seconds": f"{seconds:.1f}",
            }
            for way, (risks, seconds) in results.items()
        ]
    return rows
