"""A study: the roles that a site's columns may have, with derived columns and subsets."""

import difflib
import hashlib
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import msgspec

from hedgerow.data.expressions import Expression, parse
from hedgerow.data.ids import IdKind
from hedgerow.data.roles import Named, Role, without
from hedgerow.data.schema import Domain, Schema, parse_columns
from hedgerow.data.table import Table, fold, is_named
from hedgerow.errors import MissingStudyColumnError, SettingError
from hedgerow.files import PathLike
from hedgerow.stored import FORMATS
from hedgerow.toml import read_toml

VERSION = FORMATS["study"].version
ROLES: tuple[Role, ...] = get_args(Role)
Names = str | Sequence[str]
_LISTS = (*ROLES, "also_features", "unchecked")
_IMPLIED_BY = {"label": ["treatment"], "groups": ["treatment"], "treatment": ["label", "groups"]}


@dataclass(frozen=True, kw_only=True)
class Study:
    """What a site's columns may be used for. The site checks every job against it.

    The parameters are the keys of a study file, which `Study.of` loads. Each role takes a column's
    name or a list of names, and a job may use a column in a role only if it is declared here.

    Parameters
    ----------
    version : int, default=1
        The version of the file format.
    label : str or list of str, optional
        What a job may predict; for survival, the time.
    id : str or list of str, optional
        What vertical jobs match rows on. A list is a composite key.
    person : str, optional
        Whose row it is. One person's rows are sampled and held back together.
    weight, offset, event, entry, validation : str or list of str, optional
        The columns that jobs may name in the options of those names.
    groups : str or list of str, optional
        What statistics may be grouped by.
    treatment : str or list of str, optional
        Columns that may be a propensity model's label, a group, and a feature of other models.
    also_features : str or list of str, optional
        Columns that stay features although a label, event, id or person is derived from them.
    unchecked : str or list of str, optional
        Columns for which a failed data check is a warning and not an error.
    private : bool, default=False
        Refuse every job that is not differentially private.
    sealed : bool, default=False
        Refuse exact joint trees unless their protocol is sealed.
    columns : mapping, optional
        For each column, its public ``{"range": [low, high]}`` or ``{"categories": [...]}``.
    ids : mapping, optional
        For an id or person column, how to normalise it: "phone", "email", "code", or a mapping
        such as ``{"kind": "phone", "region": "GB"}``.
    shown : list of str or mapping of str to str, optional
        Columns that `screen` may name to other sites, or a name for each. Others get numbers.
    derive : mapping of str to str, optional
        New columns, as DuckDB expressions of one row. They are evaluated in order.
    subsets : mapping of str to str, optional
        Boolean expressions, each of which a job may name as its `subset`.
    reasons : mapping of str to list of str, optional
        A partner's reason groups, each of three or more columns. The label holder sees their names.

    Raises
    ------
    SettingError
        If a value or an expression is invalid, or an id or a person has another role.

    Examples
    --------
    >>> study = hr.Study(label="costly", derive={"costly": "cost > 150"})
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"], study=study)
    >>> study.apply("new_patients.csv")["costly"].kind
    'boolean'
    """

    version: int = VERSION
    label: Names = ()
    id: Names = ()
    person: Names = ()
    weight: Names = ()
    offset: Names = ()
    event: Names = ()
    entry: Names = ()
    validation: Names = ()
    groups: Names = ()
    treatment: Names = ()
    also_features: Names = ()
    unchecked: Names = ()
    private: bool = False
    sealed: bool = False
    columns: Mapping[str, Any] = field(default_factory=dict)
    ids: Mapping[str, Any] = field(default_factory=dict)
    shown: Mapping[str, str] = field(default_factory=dict)
    derive: Mapping[str, str] = field(default_factory=dict)
    subsets: Mapping[str, str] = field(default_factory=dict)
    reasons: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        try:
            vars(self).update({key: _names(key, getattr(self, key)) for key in _LISTS})
            vars(self).update(columns=_domains(self.columns), ids=_id_kinds(self.ids))
            vars(self).update(reasons=_reason_groups(self.reasons))
            vars(self).update(shown=_shown(self.shown))
            self._check()
        except ValueError as error:
            raise SettingError(f"The study cannot be used: {error}.") from error

    @classmethod
    def of(cls, source: "Study | Schema | PathLike | Mapping[str, Any]") -> "Study":
        """Load a study from a TOML file, or from a mapping of the same shape."""
        if isinstance(source, Study):
            return source
        if isinstance(source, Schema):
            return cls(columns=source.columns)
        try:
            content = _content(source)
            if content.get("version", VERSION) == VERSION:
                _check_keys(content)
            return cls(**{key: value for key, value in content.items() if key in KEYS})
        except ValueError as error:
            where = "" if isinstance(source, Mapping) else f" in {source}"
            problem = error.__cause__ if isinstance(error, SettingError) else error
            raise SettingError(f"The study{where} cannot be used: {problem}.") from None

    @classmethod
    def declaring(cls, named: Named) -> "Study":
        """The study that declares exactly a job's roles."""
        roles: dict[str, Any] = {role: [n for r, n in named if r == role] for role in ROLES}
        return cls(**roles)

    def names(self, *roles: str) -> list[str]:
        return [name for role in roles for name in getattr(self, role)]

    def declares(self, role: Role, name: str) -> bool:
        return is_named(name, self.names(role, *_IMPLIED_BY.get(role, ())))

    def only(self, role: Role) -> str | None:
        """The column with this role, if there is just one."""
        names = self.names(role)
        return names[0] if len(names) == 1 else None

    @property
    def schema(self) -> Schema:
        return Schema(dict(self.columns))

    def domain(self, name: str) -> Domain | None:
        return self._by_folded_name.get(fold(name))

    @cached_property
    def _by_folded_name(self) -> dict[str, Domain]:
        return self.schema.by_folded_name()

    @property
    def expressions(self) -> list[tuple[str, str, Expression]]:
        """(TOML table, name, expression) for each expression, in order of evaluation."""
        tables = {"derive": self.derive, "subsets": self.subsets}
        return [(key, n, parse(text)) for key, table in tables.items() for n, text in table.items()]

    def sources(self, names: Iterable[str]) -> list[str]:
        """The columns from which any of these is derived, directly or not."""
        wanted = set(map(fold, names))
        found: list[str] = []
        for name, text in reversed(list(self.derive.items())):
            if fold(name) in wanted:
                found += parse(text).columns
                wanted.update(map(fold, found))
        return found

    def apply(self, source: object) -> Table:
        """New rows with their derived columns, for a model that was trained under this study."""
        from hedgerow.data.deriving import read_for_prediction  # which imports this module

        return read_for_prediction(self, source, ())

    def digests(self) -> dict[str, str]:
        """A hash for each key, ignoring comments, spacing, letter case and irrelevant order."""
        parts: dict[str, Any] = {key: sorted(map(fold, self.names(key))) for key in _LISTS}
        if not self.treatment:
            del parts["treatment"]
        parts["id"] = list(map(fold, self.id))
        parts["private"] = self.private
        parts |= {"sealed": True} if self.sealed else {}
        parts["columns"] = sorted((fold(name), entry) for name, entry in self.columns.items())
        parts["ids"] = sorted((fold(name), kind) for name, kind in self.ids.items())
        parts["derive"] = [(fold(n), parse(text).canonical) for n, text in self.derive.items()]
        parts["subsets"] = sorted((n, parse(text).canonical) for n, text in self.subsets.items())
        encode = msgspec.json.encode
        return {key: hashlib.sha256(encode(part)).hexdigest()[:16] for key, part in parts.items()}

    def within(self, columns: Collection[str]) -> "Study":
        """The part of the study that concerns a table with these columns."""
        known = list(columns)
        kept: dict[str, Any] = {"derive": {}, "subsets": {}}
        for key, name, expression in self.expressions:
            if not without(expression.columns, known):
                kept[key][name] = expression.text
                known += [name] * (key == "derive")
        has = set(map(fold, known)).__contains__
        kept |= {key: [name for name in self.names(key) if has(fold(name))] for key in _LISTS}
        for key in ("columns", "ids", "shown"):
            kept[key] = {n: entry for n, entry in getattr(self, key).items() if has(fold(n))}
        kept["reasons"] = {
            n: own for n, own in self.reasons.items() if any(map(has, map(fold, own)))
        }
        return replace(self, **kept)

    def check_columns(self, columns: Sequence[str], holder: str = "the table has no") -> None:
        """Refuse a name that is not a column: a misspelt person or label would protect nothing."""
        known = list(columns)

        def require(names: Iterable[str], where: str) -> None:
            for name in without(list(names), known):
                nearest = difflib.get_close_matches(name, known, n=1)
                raise MissingStudyColumnError(
                    f"The study names {name!r} in {where}, but {holder} such column.",
                    private=f"Did you mean {nearest[0]!r}?" if nearest else "",
                    column=name,
                )

        for key, name, expression in self.expressions:
            require(expression.columns, f"[{key}] {name}")
            known += [name] * (key == "derive")
        for key in _LISTS:
            require(self.names(key), f"`{key}`")
        require(self.columns, "[columns]")
        require(self.ids, "[ids]")
        require((name for own in self.reasons.values() for name in own), "[reasons]")
        require(self.shown, "`shown`")

    def _check(self) -> None:
        if self.version != VERSION:
            raise ValueError(f"This Hedgerow reads version {VERSION}. Upgrade Hedgerow")
        for key in ("private", "sealed"):
            if not isinstance(getattr(self, key), bool):
                raise ValueError(f"`{key}` must be true or false")
        if len(self.person) > 1:
            raise ValueError("`person` must be one column. Derive one from several, with ||")
        others = self.names(*(role for role in ROLES if role not in ("id", "person")))
        for name in self.names("id", "person"):
            if is_named(name, others):
                raise ValueError(f"{name!r} is an id or a person, and can have no other role")
        for key in ("derive", "subsets"):
            _check_expressions(key, getattr(self, key))


KEYS = tuple(member.name for member in fields(Study))
AnyStudy = Study | PathLike | Mapping[str, Any]


def schema_of(source: "AnyStudy | Schema") -> Schema:
    """The schema for a private job, from a schema or a study."""
    if isinstance(source, Study | Schema):
        return Study.of(source).schema
    try:
        is_study = bool(set(_content(source)) & set(KEYS) - {"version", "columns"})
    except ValueError:
        is_study = False
    return Study.of(source).schema if is_study else Schema.of(source)


def draft(table: Table, roles: Study) -> str:
    """A study for a person to complete, with the columns' names and kinds and no value."""
    lines = ["# Every party sees this file. Fill it in from what is public, not from the data."]
    lines += [f"version = {VERSION}", "", "# A column has a role only if it is named here."]
    for role, meaning in _MEANINGS.items():
        names = roles.names(role)
        written = _written(names[0] if len(names) == 1 and role != "groups" else names)
        lines.append(f"{role} = {written}" if names else f'# {role} = "COLUMN"  # {meaning}')
    lines += ["# private = true  # refuses every job that has no epsilon", ""]
    lines += ["# [derive]", '# adult = "age >= 18"', "", "# [subsets]", '# elderly = "age >= 75"']
    lines += [
        "",
        "# Only jobs with an epsilon need what follows: a blank entry counts as none. Give a",
        "# column of codes, or a label of classes, categories in place of a range.",
    ]
    for name in without(table.names, roles.names("id", "person")):
        kind = getattr(table.stored(name), "kind", "")
        lines += ["", f"[columns.{_written(name)}]", _BLANKS.get(kind, _BLANKS["number"])]
    return "\n".join(lines) + "\n"


_MEANINGS = {
    "label": "what may be predicted, or a list of such columns",
    "id": "matches rows with sites that hold other columns",
    "person": "if someone may have several rows",
    "weight": "each row's weight",
    "offset": "added to a linear model's score",
    "event": "for survival: true if the event was seen",
    "entry": "for survival: when a row came under study",
    "validation": "true for the rows to hold back",
    "groups": "what statistics may be divided by, or a list",
    "treatment": "a propensity model's label, which may also be a group and a feature",
}
_BLANKS = {
    "number": "range = []  # such as [0, 120]",
    "boolean": "categories = [false, true]",
    "text": 'categories = []  # such as ["north", "south"]',
    "date": "range = []  # such as [2020-01-01, 2025-12-31]\n"
    "# day_first = true  # needed if dates are written like 01/02/2024",
}


def _written(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _content(source: PathLike | Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, str | Path):
        raise ValueError("Give a file's path, a mapping or a Study")
    return read_toml(source)


def _check_keys(content: Mapping[str, Any]) -> None:
    for key in content:
        if key not in KEYS:
            nearest = difflib.get_close_matches(str(key), KEYS, n=1)
            hint = f"; the nearest is {nearest[0]!r}" if nearest else f", only {', '.join(KEYS)}"
            raise ValueError(f"A study has no key {key!r}{hint}")


def _names(key: str, given: object) -> tuple[str, ...]:
    names = () if given is None else (given,) if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or not all(isinstance(n, str) and n for n in names):
        raise ValueError(f"`{key}` must be a column's name, or a list of names")
    return tuple(names)


def _reason_groups(groups: object) -> dict[str, tuple[str, ...]]:
    if not isinstance(groups, Mapping) or len(groups) > 64:
        raise ValueError('[reasons] must be a table of up to 64 lines NAME = ["column", ...]')
    named = {str(name): _names(str(name), columns) for name, columns in groups.items()}
    for name, columns in named.items():
        if not (0 < len(name) <= 100 and name.isprintable()) or len(columns) < 3:
            raise ValueError(f"[reasons] {name!r} needs a short name, and three columns or more")
    listed = [fold(column) for columns in named.values() for column in columns]
    if len(set(listed)) < len(listed):
        raise ValueError("[reasons] has a column twice")
    return named


def _shown(given: object) -> dict[str, str]:
    shown = given if isinstance(given, Mapping) else {n: n for n in _names("shown", given)}
    names = [fold(name) for name in _names("shown", list(shown.values()))]
    if len(set(names)) < len(names) or any(re.fullmatch(r"column_\d+|.{201,}", n) for n in names):
        raise ValueError("The names in `shown` must be short, distinct, and not such as column_1")
    return dict(shown)


def _domains(columns: object) -> dict[str, Domain]:
    """Parse [columns], skipping entries that are still blank as `draft` wrote them."""
    if not isinstance(columns, Mapping):
        raise ValueError("`columns` must have a [columns.NAME] table for each column")
    filled = {}
    for name, entry in columns.items():
        if isinstance(entry, Mapping):
            if strays := [key for key in entry if key in KEYS]:
                raise ValueError(f"`{strays[0]}` is under [columns.{name}]. Move it to the top")
            entry = {k: v for k, v in entry.items() if not isinstance(v, list | tuple) or v}
        if entry:
            filled[name] = entry
    return parse_columns(filled).columns


def _id_kinds(ids: object) -> dict[str, IdKind]:
    if not isinstance(ids, Mapping):
        raise ValueError('[ids] must be a table of COLUMN = "phone", "email" or "code"')
    kinds = {}
    for name, entry in ids.items():
        try:
            plain = {"kind": entry} if isinstance(entry, str) else msgspec.to_builtins(entry)
            kinds[str(name)] = msgspec.convert(plain, IdKind)
        except (ValueError, TypeError) as error:
            raise ValueError(f'[ids] {name} must be "phone", "email" or "code": {error}') from None
    return kinds


def _check_expressions(key: str, table: object) -> None:
    if not isinstance(table, Mapping):
        raise ValueError(f'[{key}] must be a table of NAME = "expression"')
    if len({fold(str(name)) for name in table}) < len(table):
        raise ValueError(f"[{key}] has a name twice")
    for name, text in table.items():
        try:
            if name in _LISTS and isinstance(text, list):
                raise ValueError("A role belongs at the top of the file")
            if not isinstance(name, str) or not name.strip() or not isinstance(text, str):
                raise ValueError("It must have a name, and an expression in quotes")
            parse(text)
        except ValueError as error:
            raise ValueError(f"[{key}] {name}: {error}") from None
