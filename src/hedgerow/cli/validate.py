"""`hedgerow evaluate`, `leave-site-out` and `recalibrate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from hedgerow.cli import options
from hedgerow.cli.display import (
    cell,
    count,
    note,
    print_json,
    print_table,
    progress_bar,
    save_columns,
)
from hedgerow.cli.parsing import column, with_groups
from hedgerow.cli.request import Request
from hedgerow.errors import SettingError
from hedgerow.outputs import VALIDATION

if TYPE_CHECKING:
    from hedgerow.models.validation_tables import Validation

Entry = Annotated[str | None, column("For Cox: the entry times, if not in the model's own column.")]
_PRINTED_THRESHOLDS = 20


@with_groups(without=["allow_dropouts"])
def evaluate(
    model_file: options.ModelFile,
    where: options.Sites,
    subset: options.Subset = None,
    by: Annotated[str | None, column("Also for each of its groups, with the gaps.")] = None,
    curves: Annotated[
        bool, Option("--curves", help="Add the calibration and decision curves.")
    ] = False,
    person: Annotated[str | None, column("Intervals allow for a person's several rows.")] = None,
    entry: Entry = None,
    out: options.TableOut = None,
    table: Annotated[
        Literal["metrics", "gaps", "calibration", "decision"] | None,
        Option(help="Which table --out writes.  [default: metrics]"),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Score a model on the rows of all the sites together."""
    if out:
        options.check_output(out, [model_file, *where.inputs], VALIDATION)
    else:
        options.refuse_unless("--out", table=table)
    if table == "gaps" and by is None:
        raise SettingError("--table gaps applies only with --by.")
    curves = curves or table in ("calibration", "decision")
    by = "site" if by and by == where.site_column else by
    given = {"subset": subset, "by": by, "curves": curves, "person": person, "entry": entry}
    if model_file.is_dir():
        from hedgerow.cli import vertical
        from hedgerow.runtime.vertical_model import VerticalModel

        options.refuse_unless("a horizontal model", **given, out=out)
        if metrics := vertical.evaluate(VerticalModel.load(model_file), where):
            (print_json if as_json else _print_metrics)(metrics)
        return

    from hedgerow.models.fitted import load_model
    from hedgerow.models.recalibration import with_own_figures
    from hedgerow.models.validation_tables import Figure, Validation
    from hedgerow.protocols.horizontal.evaluation import evaluation_job
    from hedgerow.runtime.jobs import on_subset

    model, detail = load_model(model_file), {"by": by, "curves": curves, "entry": entry}
    if model.target is None:
        options.refuse_unless("a model that has a label", **detail, person=person)
    if len(where.files or ()) == 1 and not (where.federation or where.site_column):
        model = with_own_figures(model)
    job = evaluation_job(model, None, person, **(detail if model.target else {}))
    with where.open(job.text_columns(), models=[model]) as sites:
        run = sites.run(on_subset(job, subset))
    result = run.result
    if model.target is None:
        result = Validation([Figure(metric=name, estimate=x) for name, x in result.items()])
    if as_json:
        print_json(result.metrics() | (_details(result, run.notes) if by or curves else {}))
    else:
        _print_validation(result)
    if out:
        save_columns(out, result.columns(table or "metrics"))


def _details(result: "Validation", notes: list[str]) -> dict[str, Any]:
    classes = [name for name in dict.fromkeys(f.outcome for f in result.figures) if name]

    def by_class(group: str | None) -> dict[str, Any]:
        found = {name: result.metrics(group, name) for name in classes}
        return {"classes": found} if found else {}

    tables = {
        "groups": {name: result.metrics(name) | by_class(name) for name in result.groups},
        "figures": result.figures,
        "gaps": result.gaps,
        "calibration_curve": result.calibration_curve,
        "decision_curve": result.decision_curve,
    }
    return by_class(None) | {name: rows for name, rows in tables.items() if rows} | {"notes": notes}


def _print_metrics(metrics: dict[str, float]) -> None:
    names = [name for name in metrics if not name.endswith(("_low", "_high"))]
    lines = [[n, metrics[n], metrics.get(f"{n}_low"), metrics.get(f"{n}_high")] for n in names]
    print_table(["metric", "value", "95% from", "to"], lines)


def _print_validation(result: "Validation") -> None:
    from hedgerow.models.validation_tables import Benefit, columns_of

    if all(figure.group is None and figure.outcome is None for figure in result.figures):
        _print_metrics(result.metrics())
    else:
        _print_side_by_side(result)
    curves: dict[Any, list[Benefit]] = {}
    for point in result.decision_curve:
        curves.setdefault((point.group, point.outcome), []).append(point)
    some = [p for c in curves.values() for p in c[:: -(-len(c) // _PRINTED_THRESHOLDS)]]
    for title, columns in [
        ("Gaps between groups", result.columns("gaps")),
        ("Calibration curve", result.columns("calibration")),
        ("Decision curve", columns_of(Benefit, some)),
    ]:
        _print_columns(title, columns)


def _print_side_by_side(result: "Validation") -> None:
    cells: dict[str, dict[str | None, str]] = {}
    for f in result.figures:
        interval = "" if f.low is None else f" ({cell(f.low)} to {cell(f.high)})"
        name = f.metric if f.outcome is None else f"{f.outcome}: {f.metric}"
        cells.setdefault(name, {})[f.group] = cell(f.estimate) + interval
    groups = list(dict.fromkeys(figure.group for figure in result.figures))
    header = ["metric (95% interval)", *(name or "all rows" for name in groups)]
    print_table(header, ([name, *map(row.get, groups)] for name, row in cells.items()))


def _print_columns(title: str, columns: dict[str, list[Any]]) -> None:
    if any(columns.values()):
        print(f"\n{title}:")
        print_table(list(columns), zip(*columns.values(), strict=True))


@with_groups(without=["allow_dropouts", "id_columns", "label_site"])
def leave_site_out(
    *,
    request: Request,
    where: options.Sites,
    out: options.TableOut = None,
    table: Annotated[
        Literal["sites", "pooled"] | None,
        Option(help="Which table --out writes.  [default: sites]"),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Test on each site a model that is trained on the others, and pool the figures."""
    from hedgerow.runtime import validation

    if out:
        options.check_output(out, where.inputs, VALIDATION)
    else:
        options.refuse_unless("--out", table=table)
    job = request.job(where.load_study())
    with where.open(job.text_columns(), marks=job.marks()) as sites, progress_bar("Sites") as bar:
        result = validation.leave_site_out(sites, job, bar)
    if as_json:
        by_site = {name: result.sites.metrics(name) for name in result.sites.groups}
        tables = {"sites": by_site, "figures": result.sites.figures, "pooled": result.pooled}
        print_json(tables | {"notes": result.notes})
    else:
        _print_side_by_side(result.sites)
        _print_columns("Pooled by random effects", result.columns("pooled"))
        for remark in result.notes:
            print(remark)
    if out:
        save_columns(out, result.columns(table or "sites"))


@with_groups()
def recalibrate(
    model_file: options.ModelFile,
    file: Annotated[Path, Argument(metavar="FILE", help="The site's own rows, with their labels.")],
    out: Annotated[Path, Option(metavar="MODEL", help="Where to save the new model.")],
    read: options.Read,
    intercept_only: Annotated[
        bool, Option("--intercept-only", help="Keep the slope at 1.")
    ] = False,
    study: options.StudyFile = None,
    policy: options.PolicyFile = None,
    subset: options.Subset = None,
    entry: Entry = None,
    as_json: options.AsJson = False,
) -> None:
    """Fit a model's intercept and slope to one site's own rows. Nothing leaves the site."""
    from hedgerow.models import recalibration
    from hedgerow.models.fitted import load_model
    from hedgerow.models.metrics import ProportionalHazards
    from hedgerow.runtime.policy import Policy
    from hedgerow.runtime.validation import own_rows

    options.check_model_output(out, [model_file, file, study, policy])
    if model_file.is_dir():
        raise SettingError("A vertical model must be opened first, with `hedgerow open`.")
    model, own = load_model(model_file), options.load_study(study)
    table = own_rows(model, read.of(file), own, Policy.load(policy) if policy else None, subset)
    if own and isinstance(model.loss, ProportionalHazards):
        entry = entry or own.only("entry")
    found = recalibration.recalibrate(model, table, not intercept_only, entry)
    found.model.save(out)
    if as_json:
        print_json({"rows": found.rows, "intercept": found.intercept, "slope": found.slope})
        return
    intercepts = ", ".join(map(cell, found.intercepts))
    print(f"On {count(found.rows, 'row')}: intercept {intercepts}, slope {cell(found.slope)}.")
    note(f"Saved {out}.")
