"""Differential privacy's options, and the command `schema`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from hedgerow.cli import options
from hedgerow.cli.groups import option, with_groups
from hedgerow.errors import SettingError


@dataclass(frozen=True)
class PrivacyOptions:
    """Those that go with --epsilon."""

    schema: Annotated[
        Path | None,
        Option(metavar="FILE", help="Public ranges and categories.  [default: --study's]"),
    ] = None
    delta: Annotated[
        float | None, Option(help="With --epsilon.  [default: 1e-5, or less for large tables]")
    ] = None
    max_rows_per_person: Annotated[
        int | None, Option(help="With --person: the most rows that one counts as.  [default: 1]")
    ] = None
    site_epsilons: Annotated[
        list[str] | None,
        option("--site-epsilon", "A smaller epsilon for one site. Repeatable.", "SITE=EPSILON"),
    ] = None
    honest_sites: Annotated[
        int | None, Option(help="How many sites' noise must suffice.  [default: all but one]")
    ] = None

    def values(self) -> dict[str, Any]:
        try:
            pairs = [text.rsplit("=", 1) for text in self.site_epsilons or ()]
            by_site = {site: float(epsilon) for site, epsilon in pairs}
        except ValueError:
            raise SettingError("Write --site-epsilon as SITE=EPSILON, such as york=0.5.") from None
        return asdict(self) | {"site_epsilons": by_site or None}


def _role(help: str) -> Any:
    return Option(metavar="COLUMN", help=help)


@with_groups()
def schema(
    file: Annotated[Path, Argument(help="A table with the columns; made-up rows will do.")],
    read: options.Read,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Where to write it.  [default: print it]")
    ] = None,
    drop: options.Drop = None,
    label: Annotated[list[str] | None, _role("May be predicted. Repeatable.")] = None,
    id: Annotated[list[str] | None, _role("Matches rows between sites. Repeatable.")] = None,
    person: Annotated[str | None, _role("Whose row it is.")] = None,
    weight: Annotated[str | None, _role("Each row's weight.")] = None,
    offset: Annotated[str | None, _role("Added to a linear model's score.")] = None,
    event: Annotated[str | None, _role("For survival: true if the event was seen.")] = None,
    entry: Annotated[str | None, _role("For survival: when a row came under study.")] = None,
    validation: Annotated[str | None, _role("True for the rows to hold back.")] = None,
    group: Annotated[
        list[str] | None, _role("Statistics may be divided by it. Repeatable.")
    ] = None,
) -> None:
    """Draft a study from a table's column names and types. It copies no value."""
    from hedgerow.data.read import read_table
    from hedgerow.data.study import Study, draft
    from hedgerow.files import write_atomically

    if out and out.is_file() and out.stat().st_size:
        raise SettingError(f"{out} exists, and may have been filled in. Choose another name.")
    roles = {"label": label, "id": id, "person": person, "weight": weight, "offset": offset}
    roles |= {"event": event, "entry": entry, "validation": validation, "groups": group}
    table, study = read_table(read.of(file)), Study.of(roles)
    if absent := [name for name in drop or () if name not in table]:
        raise SettingError(f"There is no column {absent[0]!r} to drop. Check its spelling.")
    study.check_columns(table.names)
    text = draft(table.without(*drop or ()), study)
    if out is None:
        print(text, end="")
        return
    options.check_output(out, [], "study")
    write_atomically(out, text.encode())
    print(
        f"Saved {out}. Name the roles there and, for --epsilon, fill in the ranges and categories."
    )
