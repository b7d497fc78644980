"""Column names: what is asked of them, and how named columns become a table."""

import re
from collections import Counter
from collections.abc import Sequence

from hedgerow.data.reading.asked import Asked
from hedgerow.data.table import Column, Table, Unreadable, fold
from hedgerow.data.text import tidy
from hedgerow.errors import DataError

MOST_COLUMNS = 20_000
UNNAMED = re.compile(r"|Unnamed: \d+|__index_level_\d+__|__null_dask_index__")  # or made up


def check_width(n_columns: int) -> None:
    if n_columns > MOST_COLUMNS:
        raise DataError(
            f"The table has {n_columns:,} columns, and the limit is {MOST_COLUMNS:,}. Leave some "
            "out, or transpose the table if its rows and columns are swapped."
        )


def is_row_index(name: str, place: int) -> bool:
    """Whether this is the unnamed column in which pandas and R save their row labels."""
    return bool(UNNAMED.fullmatch(tidy(name))) and (place == 0 or name.startswith("__"))


def assemble(
    names: Sequence[str], columns: Sequence[Column | Unreadable], n_rows: int, asked: Asked
) -> Table:
    """Leave out row labels and empty unnamed columns; mark other badly named ones unreadable."""
    names = [tidy(name) for name in names]
    uses = Counter(map(fold, names))
    named: dict[str, tuple[str, Column | Unreadable]] = {}
    for place, (name, column) in enumerate(zip(names, columns, strict=True)):
        if UNNAMED.fullmatch(name):
            is_unused = name not in asked if asked.alone else getattr(column, "kind", "") == "empty"
            if is_row_index(name, place) or is_unused:
                continue
            if not name:
                name = f"column {place + 1}"
                column = Unreadable("has values but no name. Name it, or leave it out.")
        elif uses[fold(name)] > 1:
            column = Unreadable("appears more than once. Rename all but one, or leave it out.")
        named.setdefault(fold(name), (name, column))
    return Table(dict(named.values()), n_rows)
