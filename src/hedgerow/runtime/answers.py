"""A site's randomised columns, and the answers that it has given for their cells.

Fresh noise for each job would average away, so every answer is kept, and given again. Exact noise
cannot be drawn twice from a seed, which is why the answers themselves are stored.
"""

import hashlib
import logging
import secrets
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np

from hedgerow.data.roles import require_complete
from hedgerow.data.schema import Read
from hedgerow.data.source import IdName
from hedgerow.data.spellings import Marks
from hedgerow.data.table import Table, fold
from hedgerow.errors import DataError, HedgerowError
from hedgerow.files import PathLike, lock, sync_folder
from hedgerow.privacy.database import Mark
from hedgerow.privacy.local import Codes
from hedgerow.privacy.randomising import BLANK, Rule
from hedgerow.stored import retrieve, store, version_of

log = logging.getLogger(__name__)
FORMAT, FORMAT_VERSION = "randomised answers", 2
ANSWERS_FILE = "randomised.answers"  # in a simulated site's folder
_KEY_BYTES = 16


class Given(msgspec.Struct, forbid_unknown_fields=True):
    """A column's answers under one rule. Each key is a hash of a row and its true value."""

    keys: bytes = b""
    answers: bytes = b""  # 64 bits each

    def __post_init__(self) -> None:
        if len(self.keys) % _KEY_BYTES or len(self.keys) * 8 != len(self.answers) * _KEY_BYTES:
            raise ValueError("The keys and the answers differ in number")


class _Kept(msgspec.Struct, forbid_unknown_fields=True):
    mark: Mark
    given: dict[str, Given]  # by rule. Version 1 had only this


class Answers:
    """With no `path`, they last as long as this object."""

    NOUN = "file of randomised answers"

    def __init__(self, rules: Mapping[str, Rule], path: PathLike | None = None) -> None:
        self._rules, self.path = rules, None if path is None else Path(path)
        self._given: dict[str, Given] = {}

    def mark(self) -> Mark:
        return _load(self.path).mark if self.path and self.path.exists() else Mark()

    def advance(self, starts: int) -> Mark:
        """Only a changed table changes the answers, so jobs are not counted."""
        return self.mark()

    def read(self, read: Read, as_text: Collection[str], marks: Marks | None = None) -> Table:
        """The table that `read` gives, with answers in place of the true values."""
        table = read(as_text, marks)
        if not self._rules:
            return table
        source, texts = self._source(read), set(map(fold, as_text))
        if source.n_rows != table.n_rows:
            raise DataError(
                "Its rows are not the same when read one at a time, as [randomise] needs.",
                private="Give the header the first line, and `keep` its day_first or decimal.",
            )
        if marks is None:
            for name in {name for rule in self._rules.values() for name in rule.id_columns}:
                require_complete(source, name, "id")
        with self._remembering():
            for name, rule in self._rules.items():
                truths = rule.truths(source[name])
                if ((truths == BLANK) & ~source[name].missing()).any():
                    log.warning("%r has values outside its [randomise] rule, taken as blank.", name)
                column = rule.column(self._answers(name, rule, source, truths), truths)
                table = table.with_column(name, column.as_text() if fold(name) in texts else column)
        return table

    def _source(self, read: Read) -> Table:
        """A job must not get fresh answers by choosing how a column is read."""
        rules = self._rules.items()
        marks = {fold(name): rule.decimal for name, rule in rules if rule.domain.kind == "number"}
        ids = [IdName(name) for _, rule in rules for name in rule.id_columns]
        return read([*ids, *(name for name, _ in rules if fold(name) not in marks)], marks)

    def _answers(self, name: str, rule: Rule, table: Table, truths: Codes) -> Codes:
        domain = rule.domain
        terms = fold(name), rule.epsilon, domain.range, domain.names, [*map(fold, rule.id_columns)]
        given = self._given.setdefault(msgspec.json.encode(terms).decode(), Given())
        keys = _keys(table, rule, truths)
        known = [given.keys[at : at + _KEY_BYTES] for at in range(0, len(given.keys), _KEY_BYTES)]
        if not rule.id_columns and keys[: len(known)] != known[: len(keys)]:
            raise DataError(
                "Its table has changed, and it will not randomise the same cells afresh.",
                private=f"Rows have moved, or values of {name!r} have changed. Put them back, or "
                f"give [randomise.{name}] an id, which spends its epsilon once more.",
            )
        by_key = dict(zip(known, np.frombuffer(given.answers, "<i8").tolist(), strict=True))
        if new := [row for row, key in enumerate(keys) if key not in by_key]:
            new_keys, drawn = [keys[row] for row in new], rule.draw(truths[new])
            by_key.update(zip(new_keys, drawn.tolist(), strict=True))
            given.keys += b"".join(new_keys)
            given.answers += drawn.astype("<i8").tobytes()
        return np.array([by_key[key] for key in keys], np.int64)

    @contextmanager
    def _remembering(self) -> Iterator[None]:
        """New answers are on the disk before any job sees them, and one process draws them."""
        if self.path is None:
            yield
            return
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with Path(f"{self.path}.lock").open("ab") as guard:
            lock(guard)
            mark = Mark(secrets.token_hex(8))
            if self.path.exists():
                mark, self._given = msgspec.structs.astuple(_load(self.path))
            before = sum(len(given.keys) for given in self._given.values())
            yield
            if not self.path.exists() or before < sum(len(g.keys) for g in self._given.values()):
                # An older copy that draws again must not pass for the file that it replaced.
                kept = _Kept(
                    Mark(mark.identity + secrets.token_hex(2), mark.changes + 1), self._given
                )
                store(self.path, FORMAT, FORMAT_VERSION, kept, private=True)
                sync_folder(self.path.parent)


def usual_answers(key: PathLike) -> Path:
    """Beside a real site's key, as its ledger is."""
    return Path(key).resolve().with_suffix(".answers")


def _load(path: Path) -> _Kept:
    try:
        if version_of(path) == 1:
            return _Kept(Mark("version 1", 1), retrieve(path, FORMAT, 1, dict[str, Given]))
        return retrieve(path, FORMAT, FORMAT_VERSION, _Kept)
    except HedgerowError as error:
        raise DataError(
            "Its randomised answers cannot be read, so nothing is released.",
            private=f"{error} If it is damaged, restore it from a backup.",
        ) from None


def _keys(table: Table, rule: Rule, truths: Codes) -> list[bytes]:
    """Rows that share an id and a value are numbered, so that each has noise of its own."""
    parts = []
    for name in rule.id_columns:
        text = table[name].as_text()
        parts.append(np.array([*map(fold, text.levels), ""], object)[text.values].tolist())
    seen: Counter[tuple[object, ...]] = Counter()
    keys = []
    for cell in zip(*parts or [range(table.n_rows)], truths.tolist(), strict=True):
        seen[cell] += 1
        written = msgspec.json.encode((cell, seen[cell]))
        keys.append(hashlib.blake2b(written, digest_size=_KEY_BYTES).digest())
    return keys
