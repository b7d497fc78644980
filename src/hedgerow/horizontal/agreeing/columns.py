"""Lining up the sites' columns by name. Names and kinds travel in the clear; values never do."""

from collections import Counter
from collections.abc import Mapping, Sequence

from hedgerow.data.encoding import KIND_WORDS, are_compatible
from hedgerow.data.roles import without
from hedgerow.data.table import Kind, Table, fold
from hedgerow.errors import DataError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.messages import Message

_MAX_PROBLEMS = 8


class Columns(Message):
    kinds: dict[str, Kind]
    dropped: tuple[str, ...] = ()  # which of the columns to be left out the site has


def agree_on_columns(sites: CoordinatorChannel, drop: Sequence[str]) -> dict[str, Kind]:
    kinds = agreed_kinds(sites.gather(Columns), drop)
    sites.broadcast(Columns(kinds))
    return kinds


def agreed_kinds(described: Mapping[str, Columns], drop: Sequence[str]) -> dict[str, Kind]:
    """The kind of each column, in the first site's order and spelling."""
    if problems := disagreements(described, drop):
        more = len(problems) - _MAX_PROBLEMS
        raise DataError("\n".join(problems[:_MAX_PROBLEMS] + [f"And {more} more."] * (more > 0)))
    return {name: _merged(by_site) for name, by_site in _by_column(described).items()}


def shared_kinds(described: Mapping[str, Columns]) -> dict[str, Kind]:
    """Of the columns on which the sites do not disagree."""
    kinds = {}
    for name, by_site in _by_column(described).items():
        usual = _merged(by_site)
        if len(by_site) == len(described) and all(
            are_compatible(k, usual) for k in by_site.values()
        ):
            kinds[name] = usual
    return kinds


def share_columns(coordinator: SiteChannel, table: Table, drop: Sequence[str]) -> dict[str, Kind]:
    coordinator.send(describe(table, drop))
    kinds = coordinator.receive(Columns).kinds
    if sorted(map(fold, kinds)) != sorted(map(fold, without(table.names, drop))):
        raise DataError("The coordinator listed other columns than the job allows.")
    return kinds


def describe(table: Table, drop: Sequence[str]) -> Columns:
    kinds = {name: table[name].kind for name in without(table.names, drop)}
    return Columns(kinds, tuple(name for name in drop if name in table))


def disagreements(described: Mapping[str, Columns], drop: Sequence[str]) -> list[str]:
    problems = [
        f"No site has a column {name!r} to drop. Check its spelling."
        for name in without(drop, [name for its in described.values() for name in its.dropped])
    ]
    for name, by_site in _by_column(described).items():
        if lacking := [site for site in described if site not in by_site]:
            problems.append(
                f"Column {name!r} is at {site_list(list(by_site))} but not at "
                f"{site_list(lacking)}. Add or rename it there, or drop it."
            )
        usual = _merged(by_site)
        for kind in sorted({k for k in by_site.values() if not are_compatible(k, usual)}):
            odd, others = ([s for s, k in by_site.items() if k == it] for it in (kind, usual))
            problems.append(
                f"Column {name!r} holds {KIND_WORDS[kind]} at {site_list(odd)} but "
                f"{KIND_WORDS[usual]} at {site_list(others)}. Correct it, drop it, or declare it "
                "categorical."
            )
    return problems


def kind_of(kinds: Mapping[str, Kind], name: str) -> tuple[str, Kind]:
    """A column's agreed spelling and kind."""
    for agreed, kind in kinds.items():
        if fold(agreed) == fold(name):
            return agreed, kind
    raise DataError(f"There is no column {name!r}, or it was dropped.")


def _by_column(described: Mapping[str, Columns]) -> dict[str, dict[str, Kind]]:
    spellings: dict[str, str] = {}
    columns: dict[str, dict[str, Kind]] = {}
    for site, its in described.items():
        for name, kind in its.kinds.items():
            columns.setdefault(spellings.setdefault(fold(name), name), {})[site] = kind
    return columns


def _merged(by_site: Mapping[str, Kind]) -> Kind:
    votes = Counter(kind for kind in by_site.values() if kind != "empty")
    usual: Kind = votes.most_common(1)[0][0] if votes else "empty"
    return "number" if usual == "boolean" and "number" in votes else usual


def site_list(sites: Sequence[str]) -> str:
    shown = ", ".join(map(repr, sites[:4])) + (f" and {len(sites) - 4} more" * (len(sites) > 4))
    return f"site{'s' * (len(sites) > 1)} {shown}"
