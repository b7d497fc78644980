"""`hedgerow overlap` and `hedgerow screen`."""

from typing import Annotated, Literal

from typer import Option

from hedgerow.cli import options
from hedgerow.cli.display import count, print_json, print_table, progress_bar, save_columns
from hedgerow.cli.parsing import column, option, with_groups
from hedgerow.errors import SettingError
from hedgerow.outputs import SCREENING

Ids = Annotated[
    list[str] | None, option("--id", "Match rows on it. Repeat for a composite key.", "COLUMN")
]
Protocol = Annotated[
    Literal["sealed", "two-party"] | None,
    Option(help="With a third party as the coordinator, or with none. As for `train`."),
]
_NOT_VERTICAL = ["site_column", "dask", "allow_dropouts"]


@with_groups(without=_NOT_VERTICAL)
def overlap(
    where: options.Sites,
    id_columns: Ids = None,
    protocol: Protocol = None,
    as_json: options.AsJson = False,
) -> None:
    """Count the ids that all the sites have. No site learns which."""
    from hedgerow.data.source import IdName
    from hedgerow.runtime import screening

    ids = _ids(id_columns, where)
    with where.open(list(map(IdName, ids)), id_columns=ids) as sites:
        found = screening.overlap(sites, protocol=protocol)
    if as_json:
        print_json({"common": found.common, "ids": found.ids, "notes": found.notes})
        return
    print(f"The sites have {count(found.common, 'id')} in common.")
    shares = ([site, n, f"{found.common / (n or 1):.1%}"] for site, n in found.ids.items())
    print_table(["site", "ids", "in common"], shares)


@with_groups(without=_NOT_VERTICAL)
def screen(
    where: options.Sites,
    id_columns: Ids = None,
    label: Annotated[str | None, column("Of two classes.")] = None,
    label_site: Annotated[
        str | None, Option(metavar="SITE", help="Whose label, if several have one.")
    ] = None,
    person: Annotated[
        str | None, column("The id, if the label holder has several rows for some.")
    ] = None,
    drop: options.Drop = None,
    categorical: options.Categorical = None,
    bins: Annotated[int, Option(min=2, max=31, help="For a column of numbers.")] = 10,
    lift: Annotated[bool, Option(help="Train and test a joint model, too.")] = True,
    trees: Annotated[int | None, Option(min=1, help="For the lift.  [default: up to 50]")] = None,
    depth: Annotated[int | None, Option(min=1, help="For the lift.  [default: 3]")] = None,
    seed: Annotated[int, Option(help="Seeds the choice of test rows.")] = 0,
    protocol: Protocol = None,
    out: options.TableOut = None,
    as_json: options.AsJson = False,
) -> None:
    """Say what the partners' columns are worth: information values, and the lift in AUC."""
    from hedgerow.data.source import IdName
    from hedgerow.runtime import screening

    ids, study = _ids(id_columns, where), where.load_study()
    if not (label := label or (study.only("label") if study else None)):
        raise SettingError("Say which column is the label, with --label.")
    if out:
        options.check_output(out, where.inputs, SCREENING)
    with (
        where.open([*map(IdName, ids), *(categorical or ())], id_columns=ids) as sites,
        progress_bar("Training") as progress,
    ):
        found = screening.screen(
            sites,
            label,
            drop=drop or (),
            categorical=categorical or (),
            person=person,
            label_site=label_site,
            bins=bins,
            lift=lift,
            n_estimators=trees,
            max_depth=depth,
            protocol=protocol,
            random_state=seed,
            progress=progress,
        )
    fields = ["site", "column", "information_value"]
    if out:
        save_columns(out, {name: [getattr(c, name) for c in found.columns] for name in fields})
    if as_json:
        print_json(found)
        return
    print(f"{count(found.rows, 'row')} of {count(found.common, 'common id')}.")
    print_table(fields, ([c.site, c.column, f"{c.information_value:.4f}"] for c in found.columns))
    if gain := found.lift:
        print(
            f"On {count(gain.rows, 'test row')}, the AUC is {gain.joint_auc:.4f} together and "
            f"{gain.own_auc:.4f} for {found.label_site!r} alone.\nThe lift is {gain.estimate:+.4f} "
            f"(95% interval {gain.low:+.4f} to {gain.high:+.4f})."
        )


def _ids(given: list[str] | None, where: options.Sites) -> list[str]:
    study = where.load_study()
    if not (ids := given or (study.names("id") if study else [])):
        raise SettingError("Say which column matches the rows, with --id.")
    return ids
