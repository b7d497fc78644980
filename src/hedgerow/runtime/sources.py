"""Where sites' tables come from."""

import logging
import os
import re
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hedgerow.data.batches import in_memory
from hedgerow.data.checks import as_trained
from hedgerow.data.deriving import check_derived, read_study, text_columns
from hedgerow.data.encoding import Feature
from hedgerow.data.ids import canonical_ids
from hedgerow.data.index import ABSENT, IdIndex
from hedgerow.data.parsing import Marks
from hedgerow.data.preparation import Preparation
from hedgerow.data.read import Rereadable, read_table
from hedgerow.data.reading.parquet import Folder, stamp
from hedgerow.data.roles import require_complete, without
from hedgerow.data.source import (
    IdName,
    ReadOptions,
    bare,
    declared,
    declared_of,
    ids_among,
    options_of,
)
from hedgerow.data.study import KEYS, Study
from hedgerow.data.table import Column, Table, Unreadable, fold
from hedgerow.data.values import canonical
from hedgerow.errors import DataError, MissingStudyColumnError, SettingError, explained
from hedgerow.files import PathLike
from hedgerow.privacy.randomising import Answers
from hedgerow.runtime.messages import MAX_SITES
from hedgerow.runtime.policy import Policy

log = logging.getLogger(__name__)
_REST_SECONDS, _MOST_RESTS = 1.0, 30  # a changed file is read once it has stayed the same so long
_LEAST_KEPT = 0.9  # of its rows, if a file is written over: with fewer, the writer may have died
_CUT_SHORT = (
    "The file was written over, and has lost its last id or over a tenth of its rows. If it is "
    "whole, write it under another name, and then rename it."
)


class LoadedTable:
    """A site's table under its policy and study, cached until its file changes or a job needs other
    columns as text.

    If it `keeps_last`, a file that is half written or bad does not replace the table, which is then
    `is_stale`. A table that `is_partial` may lack columns of the study, such as the label.
    """

    keeps_last = is_partial = is_stale = False

    def __init__(
        self,
        source: object,
        policy: Policy | None,
        answers: PathLike | None = None,
        study: Study | None = None,
    ) -> None:
        """`answers` is the file that keeps what the policy has randomised."""
        self.answers, self.study = Answers(policy.randomise if policy else {}, answers), study
        self._source, self._policy = declared(source, policy.read) if policy else source, policy
        self._preparation = policy.preparation if policy else Preparation()
        self.trained: Sequence[Feature] = ()  # a model's features, which say how to parse columns
        self.keys: Sequence[str] = ()  # the ids of a job that scores
        if study:
            ids = dict.fromkeys(study.names("id", "person")) | dict(study.ids)
            self._preparation = replace(self._preparation, ids={fold(n): ids[n] for n in ids})
        self._texts: set[str] = set()
        self.stamps_read: object = None
        self._how: object = None  # the cached table was asked for
        self._refused: object = None  # the stamps of a bad file
        self._ends_line = False
        self._inode_seen: int | None = None
        self._table: Table | None = None

    def __call__(self, as_text: Collection[str], marks: Marks | None = None) -> Table:
        """The table. The arguments are those of `read_table`."""
        asked = list(self.trained) if marks is None else (dict(marks), set(as_text))
        ids = ids_among(as_text) if self.options.missing or self.trained else None
        stamps = self.file_stamps()
        suits = self._how == (asked, ids) and self._suits(as_text)
        if not suits or stamps not in (self.stamps_read, self._refused or self.stamps_read):
            try:
                self._load(as_text, marks)
                self._how, self._refused = (asked, ids), None
            except (DataError, SettingError) as error:
                if not (suits and self.keeps_last and self._inode):
                    raise
                log.warning("The earlier table stays in use. %s", explained(error))
                self._refused = stamps
        self.is_stale = self._refused is not None and self._refused == stamps
        assert self._table is not None
        return self._table

    @property
    def options(self) -> ReadOptions:
        """How the table's owner declares that it is written."""
        return declared_of(self._source)

    def checked(self) -> Table:
        """Read and validate the table at start-up. If the site serves only private jobs, no cell's
        value may stop it."""
        if (self._policy and self._policy.privacy.is_required) or (
            self.study and self.study.private
        ):
            return self((), {})
        table = self(())
        if self.study:
            check_derived(self.study, table)
        return table

    @property
    def _inode(self) -> int | None:
        """It changes when another file is renamed into place, and not when this is written over."""
        return self._path.stat().st_ino if self._path and self._path.exists() else None

    def file_stamps(self) -> object:
        if (path := self._path) is None:
            return None
        return {file: stamp(file) for file in (Folder.at(path).files if path.is_dir() else [path])}

    @property
    def _path(self) -> Path | None:
        file = bare(self._source)
        return Path(file).expanduser() if isinstance(file, str | Path) else None

    def _load(self, as_text: Collection[str], marks: Marks | None) -> None:
        stamps = self.file_stamps()
        last = self._table if self.keeps_last and stamps != self.stamps_read else None
        for _ in range(0 if last is None else _MOST_RESTS):
            time.sleep(_REST_SECONDS)
            if stamps == (stamps := self.file_stamps()):
                break
        was_written_over, self._inode_seen = self._inode_seen == self._inode, self._inode
        ends_line, table = _ends_a_line(self._path), self._read(as_text, marks)
        if self._policy:
            self._policy.check_columns(table)
        if last is not None:
            if stamps != self.file_stamps() or (self._ends_line and not ends_line):
                raise DataError("The file is still being written, or its last line is not ended.")
            if ends_line and was_written_over and _looks_cut(last, table, self.keys):
                raise DataError(_CUT_SHORT)
            is_alike = self._texts == set(as_text)
            for name in (name for name in last.names if is_alike and name in table):
                was, now = last.stored(name), table.stored(name)
                if isinstance(was, Column) and isinstance(now, Unreadable):
                    raise DataError("A column cannot be read.", private=str(now.error(repr(name))))
        self._table, self._texts = table, set(as_text)
        self.stamps_read, self._ends_line = stamps, ends_line

    def _read(self, as_text: Collection[str], marks: Marks | None) -> Table:
        read = partial(self.answers.read, partial(self._preparation.read, self._settled_source()))
        if not self.study:
            return read(as_text, marks)
        try:
            return read_study(self.study, read, as_text, marks)
        except MissingStudyColumnError:
            if not self.is_partial:
                raise
        study = self.study.within(read((), None).names)
        if absent := without(self.study.names("id", "person"), study.names("id", "person")):
            raise DataError(f"The scoring table has no column {absent[0]!r}, as the study needs.")
        return read_study(study, read, as_text, marks)

    def _settled_source(self) -> object:
        return as_trained(self._source, self._preparation.unrenamed(self.trained))

    def _suits(self, as_text: Collection[str]) -> bool:
        if (table := self._table) is None:
            return False
        more = [name for name in set(as_text) - self._texts if name in table]
        are_text = all(getattr(table.stored(name), "kind", "") == "text" for name in more)
        return are_text and self._texts <= set(as_text)


def _looks_cut(earlier: Table, table: Table, keys: Sequence[str]) -> bool:
    """Text that is cut at the end of a line is still a table, whose lost people would be scored as
    absent. An export that keeps its order then lacks its last id."""
    if not keys or table.n_rows >= earlier.n_rows or not all(key in earlier for key in keys):
        return False
    if table.n_rows < _LEAST_KEPT * earlier.n_rows:
        return True
    last = canonical_ids(earlier.take(np.array([earlier.n_rows - 1])), keys).text()
    return bool(IdIndex(canonical_ids(table, keys)).find(last)[0] == ABSENT)


def _ends_a_line(path: Path | None) -> bool:
    """Whether it is delimited text that ends in a line break. Other formats show a cut anyway."""
    if not (path and path.suffix.lower() in (".csv", ".tsv", ".txt") and path.is_file()):
        return False
    with suppress(OSError), path.open("rb") as file:
        file.seek(-2, os.SEEK_END)
        return file.read().rstrip(b"\0").endswith((b"\n", b"\r"))
    return False


def named_sources(
    tables: Any, site_column: str | None, as_text: Sequence[str] = ()
) -> dict[str, Any]:
    if site_column is not None:
        return _parts(tables, site_column, as_text)
    if isinstance(tables, Mapping):
        return {str(name): source for name, source in tables.items()}
    if not isinstance(tables, list | tuple):
        raise SettingError("Give a table for each site, or one table and its site_column.")
    sources: dict[str, Any] = {}
    for number, source in enumerate(tables, 1):
        name = Path(file).stem if isinstance(file := bare(source), str | Path) else f"site{number}"
        if name in sources:
            raise SettingError(f"Two sites would be named {name!r}. Rename one of the files.")
        sources[name] = source
    return sources


def _parts(source: Any, column: str, as_text: Sequence[str]) -> dict[str, Rereadable]:
    def split(texts: Collection[str], marks: Marks | None) -> dict[str, Table]:
        table = read_table(source, as_text=[IdName(column), *texts], marks=marks)
        table.metadata = replace(table.metadata, read=options_of(source))
        return split_by_column(table, column)

    recent: list[Any] = []  # every site asks alike, and with `keep` in up to four ways

    def again(name: str, as_text: Collection[str], marks: Marks | None = None) -> Table:
        asked = set(as_text), ids_among(as_text), marks
        if not (parts := next((found for key, found in recent[:] if key == asked), None)):
            recent[:] = [(asked, parts := split(as_text, marks)), *recent[:3]]
        return parts[name]

    parts = split(as_text, None)
    return {name: Rereadable(part, partial(again, name)) for name, part in parts.items()}


def split_texts(given: Any) -> list[str]:
    """The columns to keep as written, when one table is divided among sites with this study."""
    is_by_site = isinstance(given, Mapping) and not set(given) & set(KEYS)
    studies = [] if given is None else given.values() if is_by_site else [given]
    is_study = (study for study in studies if isinstance(study, Study | Mapping | str | Path))
    return [name for study in is_study for name in text_columns(Study.of(study))]


def site_studies(
    given: Any,
    sources: Mapping[str, object],
    policies: Mapping[str, Policy],
    *,
    is_vertical: bool,
    site_column: str | None = None,
) -> tuple[Study | None, dict[str, Study]]:
    """The coordinator's study and each simulated site's, from one for all or a mapping by site."""
    if given is None:
        return None, {}
    if isinstance(given, Mapping) and any(
        (key in sources and key not in KEYS) or isinstance(value, Study | Path)
        for key, value in given.items()
    ):
        if unknown := set(given) - set(sources):
            raise SettingError(f"There is a study for {min(unknown)!r}, but no such site.")
        studies = {name: Study.of(value) for name, value in given.items()}
        labels = {fold(name): name for study in studies.values() for name in study.names("label")}
        own = Study(label=[*labels.values()]) if is_vertical else next(iter(studies.values()))
        return own, studies
    study = Study.of(given)
    if is_vertical:  # each takes the part that concerns its own columns
        names = {n: LoadedTable(source, policies.get(n))(()).names for n, source in sources.items()}
        study.check_columns([name for columns in names.values() for name in columns], "no site has")
        studies = {site: study.within(columns) for site, columns in names.items()}
        if split := set(study.derive).difference(*(part.derive for part in studies.values())):
            raise SettingError(f"The study derives {min(split)!r} from several sites' columns.")
        return study, studies
    if site_column:  # which the sites' tables lack
        columns = {n: domain for n, domain in study.columns.items() if without([n], [site_column])}
        study = replace(study, groups=without(study.groups, [site_column]), columns=columns)
    return study, dict.fromkeys(sources, study)


def check_site_count(sites: Collection[str]) -> None:
    if not 1 <= len(sites) <= MAX_SITES:
        raise SettingError(f"There are {len(sites):,} sites; there must be 1 to {MAX_SITES}.")


def check_part_names(sites: Iterable[str]) -> None:
    """The name of a site that stores a model part must be usable for a file and a folder."""
    for name in sites:
        if not name or set(name) & set("/\\\0") or name.lower() in ("coordinator", ".", ".."):
            raise SettingError(f"{name!r} cannot name a site that stores a part. Rename it.")


def party_names(sites: Sequence[str]) -> list[str]:
    """Names that are fit for certificates, which allow less than files do."""
    names = [re.sub(r"[^A-Za-z0-9._-]", "_", site)[:64].strip("._-") for site in sites]
    is_usable = all(names) and len({name.lower() for name in names}) == len(names)
    return names if is_usable else [f"site{number}" for number in range(1, len(names) + 1)]


def split_by_column(table: Table, column: str) -> dict[str, Table]:
    """A site for each value of `column`, in its commonest spelling. The sites' tables lack it."""
    require_complete(table, column, "site")
    text = table[column].as_text()
    commonest_first = np.argsort(-np.bincount(text.values), kind="stable").tolist()
    spellings = {canonical(text.levels[at]): text.levels[at] for at in reversed(commonest_first)}
    if len(spellings) > MAX_SITES:
        raise DataError(
            f"Column {column!r} has {len(spellings):,} values, and the limit is {MAX_SITES} sites."
        )
    names, places = np.unique([spellings[canonical(n)] for n in text.levels], return_inverse=True)
    sites = places[text.values]
    rest = in_memory(table.without(column))
    groups = np.split(np.argsort(sites, kind="stable"), np.cumsum(np.bincount(sites))[:-1])
    return {str(name): rest.take(rows) for name, rows in zip(names, groups, strict=True)}
