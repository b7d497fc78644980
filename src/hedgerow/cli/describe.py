"""`hedgerow schema`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hedgerow.cli import options
from hedgerow.cli.parsing import column, with_groups
from hedgerow.errors import SettingError


@with_groups()
def schema(
    file: Annotated[Path, Argument(help="A table with the columns; made-up rows will do.")],
    read: options.Read,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Where to write it.  [default: print it]")
    ] = None,
    drop: options.Drop = None,
    label: Annotated[list[str] | None, column("May be predicted. Repeatable.")] = None,
    id: Annotated[list[str] | None, column("Matches rows between sites. Repeatable.")] = None,
    person: Annotated[str | None, column("Whose row it is.")] = None,
    weight: Annotated[str | None, column("Each row's weight.")] = None,
    offset: Annotated[str | None, column("Added to the score, such as a log exposure.")] = None,
    event: Annotated[str | None, column("For survival: true if the event was seen.")] = None,
    entry: Annotated[str | None, column("For survival: when a row came under study.")] = None,
    validation: Annotated[str | None, column("True for the rows to hold back.")] = None,
    group: Annotated[
        list[str] | None, column("Statistics may be divided by it. Repeatable.")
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
