"""Run benchmarks, and rewrite their tables in the docs."""

import argparse
import socket
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    accuracy,
    audit,
    blanks,
    classical,
    cluster,
    description,
    flare,
    forests,
    formulas,
    horizontal,
    horizontal_sealed,
    inference,
    large,
    linear,
    network,
    privacy,
    private_models,
    private_scoring,
    reasons,
    scorecard,
    screening,
    sealed_shares,
    serving,
    shapes,
    strategies,
    survival,
    two_party,
    twoparty,
    validation,
    vertical,
    vertical_linear,
)
from benchmarks.tools import ROOT, Setting
from hedgerow.files import write_atomically

TABLES = {
    "accuracy": accuracy.horizontal,
    "audit": audit.defaults,
    "audit-other-jobs": audit.other_jobs,
    "audit-speed": audit.speed,
    "regression-agreement": linear.agreement,
    "regression-speed": linear.speed,
    "inference-agreement": inference.agreement,
    "inference-coverage": inference.coverage,
    "inference-speed": inference.speed,
    "formulas": formulas.speed,
    "imputation-coverage": blanks.imputation_coverage,
    "blanks-speed": blanks.blanks_speed,
    "weighting-coverage": blanks.weighting_coverage,
    "weighting-speed": blanks.weighting_speed,
    "cox-agreement": survival.agreement,
    "cox-trials": survival.trials,
    "kaplan-meier": survival.curves,
    "survival-trials": description.survival_trials,
    "survival-speed": description.survival_speed,
    "description-trials": description.description_trials,
    "description-speed": description.description_speed,
    "validation-agreement": validation.agreement,
    "validation-coverage": validation.coverage,
    "validation-speed": validation.speed,
    "pooled": horizontal.against_pooled,
    "startup": horizontal.startup,
    "federated": network.against_federated,
    "sites": network.many_sites,
    "latency": network.latency,
    "sealed": vertical.against_secureboost,
    "sealed-accuracy": accuracy.sealed,
    "matching": vertical.matching,
    "joint-prediction": vertical.joint_prediction,
    "vertical-regression-accuracy": vertical_linear.accuracy,
    "vertical-regression-speed": vertical_linear.speed,
    "two-party": two_party.speed,
    "two-party-link": two_party.on_a_slow_link,
    "two-party-accuracy": two_party.against_pooled,
    "horizontal-sealed": horizontal_sealed.against_joint,
    "sealed-on-shares": sealed_shares.cost,
    "two-party-regression-speed": vertical_linear.two_party_speed,
    "secureboost": twoparty.against_secretflow,
    "two-party-matching": twoparty.matching,
    "two-party-prediction": twoparty.prediction,
    "buckets-accuracy": twoparty.buckets_accuracy,
    "forest-accuracy": forests.accuracy,
    "forest-speed": forests.speed,
    "strategies": strategies.compare,
    "shapes": shapes.ratios,
    "one-row": shapes.one_row,
    "large": large.ten_times,
    "private-boosting": privacy.accuracy,
    "private-boosting-speed": privacy.speed,
    "classical-accuracy": classical.accuracy,
    "classical-under-rules": classical.under_rules,
    "inertia": classical.inertia,
    "classical-speed": classical.speed,
    "dask": cluster.against_one_process,
    "nvflare": flare.against_nvflare_xgboost,
    "private-models-accuracy": private_models.accuracy,
    "private-models-speed": private_models.speed,
    "randomised-labels": private_models.randomised_labels,
    "screening-values": screening.values,
    "screening-lift": screening.lift,
    "serving": serving.speed,
    "private-scoring": private_scoring.speed,
    "scorecard": scorecard.against_optbinning,
    "reasons-cost": reasons.cost,
    "reasons-disclosure": reasons.disclosure,
    "reasons-transfer": reasons.transfer,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; all by default")
    parser.add_argument("--shared", type=Path, default=ROOT.parent / "shared")
    parser.add_argument("--secretflow", help="a Python that has secretflow-lite")
    parser.add_argument("--optbinning", default=sys.executable, help="a Python that has it")
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - set(TABLES):
        parser.error(f"there is no table {min(unknown)!r}")
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("peers listen on every interface: use a loopback-only network namespace")

    with tempfile.TemporaryDirectory() as scratch:
        setting = Setting(
            arguments.shared, Path(scratch), arguments.secretflow, arguments.optbinning
        )
        for name in arguments.tables or TABLES:
            table = markdown(TABLES[name](setting))
            print(f"{name}\n{table}\n", flush=True)
            start = f"<!-- {name} -->\n"
            page = next(p for p in (ROOT / "docs").glob("*.md") if start in p.read_text())
            before, rest = page.read_text().split(start)
            after = rest[rest.index("<!-- end -->") :]
            write_atomically(page, f"{before}{start}{table}\n{after}".encode(), edits=True)


def markdown(rows):
    header = list(rows[0])
    lines = [header, ["---"] * len(header), *([row.get(key, "") for key in header] for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


main()
