"""Lining up the sites' columns by name. Names, kinds and formats travel in the clear; values
never do."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from msgspec import field

from hedgerow.data.encoding import KIND_WORDS, are_compatible
from hedgerow.data.roles import Roles, without
from hedgerow.data.source import ReadOptions
from hedgerow.data.table import Kind, Table, fold
from hedgerow.data.values import FLAG_SPELLINGS, common_spelling, flag_spelling
from hedgerow.errors import DataError, MissingColumnError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.messages import Message

_MAX_PROBLEMS = 8
_IF_SERIAL = "If the numbers are a spreadsheet's dates, save them as dates."
_IF_KINDS_DIFFER = "Correct it, drop it, or declare it categorical."


class Columns(Message):
    """A site's description of its columns, or the one that all sites have agreed."""

    kinds: dict[str, Kind]
    dropped: tuple[str, ...] = ()  # which of the columns to be left out the site has
    flags: dict[str, tuple[str, str]] = field(default_factory=dict)  # words for no and yes
    read: ReadOptions = ReadOptions()  # what its owner declares of numbers, dates and blanks

    def __post_init__(self) -> None:
        if not set(self.flags.values()) <= set(FLAG_SPELLINGS):
            raise ValueError("Those are not words for no and yes")


def agree_on_columns(sites: CoordinatorChannel, drop: Sequence[str]) -> dict[str, Kind]:
    """The coordinator's side. Raises DataError, with every difference, unless the sites agree."""
    kinds = agreed_kinds(sites.gather(Columns), drop)
    sites.broadcast(Columns(kinds))
    return kinds


def share_columns(coordinator: SiteChannel, table: Table, drop: Sequence[str]) -> dict[str, Kind]:
    """The site's side of `agree_on_columns`."""
    coordinator.send(own := describe(table, drop))
    return checked_kinds(coordinator.receive(Columns).kinds, own)


def checked_kinds(kinds: dict[str, Kind], own: Columns) -> dict[str, Kind]:
    if sorted(map(fold, kinds)) != sorted(map(fold, own.kinds)):
        raise DataError("The coordinator listed other columns than the job allows.")
    return kinds


def agreed_kinds(
    described: Mapping[str, Columns], drop: Sequence[str], remedy: str = _IF_KINDS_DIFFER
) -> dict[str, Kind]:
    """The kind of each column, in the first site's order and spelling."""
    if problems := disagreements(described, drop, remedy):
        more = len(problems) - _MAX_PROBLEMS
        raise DataError("\n".join(problems[:_MAX_PROBLEMS] + [f"And {more} more."] * (more > 0)))
    return {name: _merged(by_site) for name, by_site in _by_column(described).items()}


def shared_kinds(described: Mapping[str, Columns]) -> dict[str, Kind]:
    """The kinds of the columns on which the sites do not disagree."""
    kinds = {}
    for name, by_site in _by_column(described).items():
        usual = _merged(by_site)
        if len(by_site) == len(described) and all(
            are_compatible(k, usual) for k in by_site.values()
        ):
            kinds[name] = usual
    return kinds


def flags_among(levels: Mapping[str, Collection[str]]) -> dict[str, tuple[str, str]]:
    """The words for no and yes in each of a site's text columns that holds a flag."""
    return {name: words for name, texts in levels.items() if (words := flag_spelling(texts))}


def agreed_flags(described: Mapping[str, Columns]) -> dict[str, tuple[str, str]]:
    """By folded name, one spelling for each column that sites write in several ways, and that is
    of flags wherever it is text. A site that has numbers there must have only 0 and 1."""
    flagged = {fold(name) for columns in described.values() for name in columns.flags}
    forms: dict[str, set[Kind | tuple[str, str]]] = {name: set() for name in flagged}
    for columns in described.values():
        for name, kind in columns.kinds.items():
            if fold(name) in flagged and kind != "empty":
                forms[fold(name)].add(columns.flags.get(name, kind))
    return {
        name: common_spelling([form for form in found if isinstance(form, tuple)])
        for name, found in sorted(forms.items())
        if len(found) > 1 and found.isdisjoint(["text", "date"]) and found - {"number", "boolean"}
    }


def describe(table: Table, drop: Sequence[str]) -> Columns:
    kinds = {name: table[name].kind for name in without(table.names, drop)}
    return Columns(kinds, tuple(name for name in drop if name in table))


def disagreements(
    described: Mapping[str, Columns], drop: Sequence[str], remedy: str = _IF_KINDS_DIFFER
) -> list[str]:
    problems = [
        f"No site has a column {name!r} to drop. Check its spelling."
        for name in without(
            drop, [name for columns in described.values() for name in columns.dropped]
        )
    ]
    for name, by_site in _by_column(described).items():
        if lacking := [site for site in described if site not in by_site]:
            problems.append(
                f"Column {name!r} is at {site_list(list(by_site))} but not at "
                f"{site_list(lacking)}. Add or rename it there, or drop it."
            )
        usual = _merged(by_site)
        for kind in sorted({k for k in by_site.values() if not are_compatible(k, usual)}):
            odd, others = ([s for s, k in by_site.items() if k == which] for which in (kind, usual))
            advice = _IF_SERIAL if {kind, usual} == {"number", "date"} else remedy
            problems.append(
                f"Column {name!r} holds {KIND_WORDS[kind]} at {site_list(odd)} but "
                f"{KIND_WORDS[usual]} at {site_list(others)}. {advice}"
            )
    return problems


def kind_of(kinds: Mapping[str, Kind], name: str) -> tuple[str, Kind]:
    """A column's agreed spelling and kind."""
    for agreed, kind in kinds.items():
        if fold(agreed) == fold(name):
            return agreed, kind
    raise MissingColumnError(f"There is no column {name!r}, or it was dropped.", column=name)


def feature_kinds(roles: Roles, kinds: Mapping[str, Kind]) -> dict[str, Kind]:
    """Those of a job's features. There must be one, and its categorical columns must exist."""
    for name in roles.categorical:
        kind_of(kinds, name)
    if not (names := roles.features(list(kinds))):
        raise DataError("No columns are left to learn from.")
    return {name: kinds[name] for name in names}


def _by_column(described: Mapping[str, Columns]) -> dict[str, dict[str, Kind]]:
    spellings: dict[str, str] = {}
    by_name: dict[str, dict[str, Kind]] = {}
    flags = agreed_flags(described)
    for site, columns in described.items():
        for name, kind in columns.kinds.items():
            if fold(name) in flags:
                kind = "number" if flags[fold(name)] == ("0", "1") else "text"
            by_name.setdefault(spellings.setdefault(fold(name), name), {})[site] = kind
    return by_name


def _merged(by_site: Mapping[str, Kind]) -> Kind:
    votes = Counter(kind for kind in by_site.values() if kind != "empty")
    usual: Kind = votes.most_common(1)[0][0] if votes else "empty"
    return "number" if usual == "boolean" and "number" in votes else usual


def site_list(sites: Sequence[str]) -> str:
    shown = ", ".join(map(repr, sites[:4])) + (f" and {len(sites) - 4} more" * (len(sites) > 4))
    return f"site{'s' * (len(sites) > 1)} {shown}"
