"""Noticing a column that is mostly unknown, newly blank or out of range.

A column is held against what training settled, against the other sites' rows, or against a study.
"""

import json
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace
from numpy.typing import NDArray

from hedgerow.data.batches import by_columns
from hedgerow.data.deriving import as_listed
from hedgerow.data.encoding import Feature, Usual, as_float32, look_up
from hedgerow.data.fingerprint import hash_texts
from hedgerow.data.schema import Domain
from hedgerow.data.source import ReadOptions, Settled, declared
from hedgerow.data.table import Column, Kind, Table, fold, spelt
from hedgerow.data.values import truth, unpadded
from hedgerow.errors import DataError
from hedgerow.native import in_parallel, kernel

Counts = NDArray[np.int64]
ENOUGH = 20  # rows, to refuse a column or to judge its blanks
FEW = 5  # rows, to warn of its values
_FEW_VALUES = 32
_SAMPLE = 2000  # rows are enough to tell a share
_BLANK_SHARES = (0.0, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75)
_FAR = 4  # times beyond the usual sizes
# A tally has 128 cells, for the hashes of text or for the signs and powers of two of numbers.
_SIZES, CELLS, _SMALLEST = 64, 128, -24
_ZEROS, _BLANKS, _MONTH_FIRST, _DAY_FIRST, _VARIES, _SPREAD = range(CELLS, CELLS + 6)
_CODE_MINUS_1, _CODE_0, _CODE_1, _CODE_2, _CODE_3, WIDTH = range(_SPREAD + 1, _SPREAD + 7)
_CODES = slice(_CODE_MINUS_1, WIDTH)  # the rows of each
POOLED = slice(_VARIES)  # the part of a tally that `usual_of` needs
# A site's votes have the same cells. Those of numbers are sizes, then spreads, then three signs.
_SPREADS, _SIGNS = slice(_SIZES, CELLS - 3), slice(CELLS - 3, CELLS)
_FILLED, _MANY_VALUES, _IS_FLAG, VOTES = range(CELLS, CELLS + 4)
_CODE_CELLS = {str(code): code % CELLS for code in range(-9, 100)}
_STEPS, _ALIKE = 4, 3  # spreads go in four steps to a doubling, and are alike within three
_EDGES = 2.0 ** np.arange(_SMALLEST, _SMALLEST + _SIZES + 1)
_FLAG = "0 and 1"
_CODINGS = {frozenset(its.split(" and ")): its for its in (_FLAG, "1 and 2", "-1 and 1")}
UNMEASURED = Usual(is_measured=False)
_IF_RIGHT = (
    "Correct the table, or if it is right, give --study a file with `unchecked = [...]`, or in "
    "Python call `model.uncheck(...)`."
)


class Finding(NamedTuple):
    """`problem` continues a sentence that starts with the column's name, and quotes no cell."""

    column: str
    problem: str
    refuses: bool = False
    example: str = ""  # for the table's owner alone
    n_rows: float = np.inf  # that it tells of, if they may be fewer than the floor

    @property
    def sentence(self) -> str:
        return f"Column {self.column!r} {self.problem}."


def tallies(table: Table, names: Sequence[str]) -> Counts:
    """(columns, WIDTH), which add up over a site's shards."""
    found: dict[str, Counts] = {}
    for few in by_columns(table, names):
        columns = [few[name] for name in few.names]
        found.update(zip(map(fold, few.names), in_parallel(_with_spread, columns), strict=True))
    return np.array([found[fold(name)] for name in names], np.int64).reshape(-1, WIDTH)


def cells_of(texts: Iterable[str]) -> NDArray[np.intp]:
    """By a hash, except that flags and small codes never share a cell."""
    keys = list(map(_key, texts))
    cells = (hash_texts(keys) % CELLS).tolist()
    return np.array(list(map(_CODE_CELLS.get, keys, cells)), np.intp)


def _key(text: str) -> str:
    return unpadded(text) if (flag := truth(text)) is None else str(int(flag))


def _tally(column: Column) -> Counts:
    tally = np.zeros(WIDTH, np.int64)
    if column.kind == "text":
        rows = np.bincount(column.values + 1, minlength=len(column.levels) + 1)
        np.add.at(tally, cells_of(column.levels), rows[1:])
        tally[_BLANKS] = rows[0]
        keys = np.array(list(map(_key, column.levels[:_FEW_VALUES])), object)
        tally[_CODES] = [rows[1 : len(keys) + 1][keys == str(code)].sum() for code in range(-1, 4)]
    else:
        _tally_numbers(as_float32(column.values).view(np.uint32), tally)
    if column.day_first is not None:
        tally[_MONTH_FIRST + column.day_first] = 1
    return tally


def _with_spread(column: Column) -> Counts:
    """The deviation of the numbers' logarithms, which a change of units leaves as it is."""
    tally = _tally(column)
    if tally[_VARIES]:
        sizes = np.sort(np.abs(column.values[:: len(column.values) // _SAMPLE | 1]))
        logs = np.log2(sizes[(sizes > 0) & (sizes < np.inf)], dtype=np.float64)
        if outer := len(logs) // 20:
            spread = np.clip(logs, logs[outer], logs[-1 - outer]).std()
            tally[_SPREAD] = _STEPS * np.log2(np.clip(spread * 2**10, 1, 2**14))
    return tally


@kernel
def _tally_numbers(floats: NDArray[np.uint32], tally: Counts) -> None:
    first = -1
    for word in floats:
        bits: Any = np.int64(word)
        size = bits & 0x7FFFFFFF
        if size > 0x7F800000:
            tally[_BLANKS] += 1
            continue
        if first < 0:
            first = bits
        elif bits != first:
            tally[_VARIES] = 1
        if size in (0, 0x3F800000) or bits in (0x40000000, 0x40400000):  # 0, 1 or -1; 2 or 3
            code = (size > 0) + (size > 0x3F800000) + (size > 0x40000000)
            tally[_CODE_0 + (-1 if bits == 0xBF800000 else code)] += 1
        power = min(max(int(size >> 23) - 127 - _SMALLEST, 0), _SIZES - 1)
        tally[_ZEROS if size == 0 else power + _SIZES * (bits >> 31)] += 1


def usual_of(tally: Counts, kind: Kind, floor: int) -> Usual | None:
    """None if there are too few rows to say anything."""
    floor, cells = max(floor, ENOUGH), tally[:CELLS]
    n_blanks, n_values = tally[_BLANKS], tally[:_BLANKS].sum()
    orders = np.flatnonzero(tally[_MONTH_FIRST : _DAY_FIRST + 1])
    day_first = bool(orders[0]) if len(orders) == 1 else None
    if n_blanks + n_values < 2 * floor:
        return None if day_first is None else Usual(day_first=day_first, is_measured=False)
    share = 1 if n_values < floor else n_blanks / (n_blanks + n_values) * (n_blanks >= floor)
    blanks = max(its for its in _BLANK_SHARES if its <= share)
    if kind == "date":
        return Usual(blanks, day_first=day_first)
    if kind == "text":
        common = np.sort(cells[cells >= 2 * floor])[-_FEW_VALUES:].sum()
        return Usual(blanks, has_few_values=bool(common >= max(0.8 * n_values, 1)))
    by_sign = {-1: cells[_SIZES:].sum(), 0: tally[_ZEROS], 1: cells[:_SIZES].sum()}
    signs: Any = tuple(sign for sign in (-1, 0, 1) if by_sign[sign] >= floor)
    running, sizes = np.cumsum(cells[:_SIZES] + cells[_SIZES:]), None
    if running[-1] >= 2 * floor:
        outer = max(floor, running[-1] // 100)
        low, high = running.searchsorted([outer, running[-1] - outer + 1]).tolist()
        if low > 0 and high < _SIZES - 1 and _is_telling(running, low, high, floor):
            sizes = float(_EDGES[low]), float(_EDGES[high + 1])
    return Usual(blanks, sizes, signs)


def _is_telling(running: Counts, low: int, high: int, floor: int) -> bool:
    """Leaving the floor's rows out at each end of a short column may leave only its median."""
    n_outside = running[low - 1] + running[-1] - running[high]
    return bool(running[-1] >= 4 * floor or n_outside < floor)


def own_usual(table: Table, names: Sequence[str], floor: int) -> dict[str, Usual]:
    pairs = zip(names, tallies(table, names), strict=True)
    own = {fold(n): usual for n, its in pairs if (usual := usual_of(its, table[n].kind, floor))}
    return marking_replaced(own, table)


def marking_replaced(usual: Mapping[str, Usual], table: Table) -> dict[str, Usual]:
    """`usual` is by folded name."""
    replaced = [name for name in table.known.replaced if name in table]
    return {**usual, **{n: replace(usual.get(n, UNMEASURED), is_replaced=True) for n in replaced}}


def with_usual(features: Iterable[Feature], usual: Mapping[str, Usual]) -> tuple[Feature, ...]:
    """`usual` is by folded name. What an earlier model settled stays."""
    return tuple(replace(f, usual=f.usual or usual.get(fold(f.name), UNSET)) for f in features)


def as_declared(usual: Usual | None, kind: Kind, read: ReadOptions) -> Usual | None:
    """With what of the options bears on a column of this kind."""
    usual = usual or UNMEASURED
    is_open = kind == "date" and usual.day_first is None
    usual = replace(
        usual,
        missing=read.missing,
        decimal=read.decimal if kind == "number" else None,
        day_first=read.day_first if is_open else usual.day_first,
    )
    return None if usual == UNMEASURED else usual


def in_common(declarations: Sequence[ReadOptions | Usual]) -> ReadOptions:
    """What every site declares. One site's code for missing may be a value at another."""
    first, codes = declarations[0], [set(map(spelt, its.missing)) for its in declarations]
    return ReadOptions(
        decimal=first.decimal if len({its.decimal for its in declarations}) == 1 else None,
        day_first=first.day_first if len({its.day_first for its in declarations}) == 1 else None,
        missing=tuple(code for code in first.missing if all(spelt(code) in its for its in codes)),
    )


def as_trained(source: Any, features: Sequence[Feature]) -> Any:
    """The source, to be read as training's were wherever it leaves that open."""
    if not features:
        return source
    stored = [its.usual or UNMEASURED for its in features]
    pairs = zip(features, stored, strict=True)
    settled = {f.name: Settled(f.kind, its.day_first, its.decimal) for f, its in pairs}
    source = declared(source, settled=settled)
    codes = dict.fromkeys([*source.options.missing, *in_common(stored).missing])
    source.options = replace(source.options, missing=tuple(codes))
    return source


def sample_of(table: Table, names: Sequence[str]) -> Table:
    """Evenly spaced rows of the columns that can be read."""
    readable = [name for name in names if name in table and isinstance(table.stored(name), Column)]
    chosen = Table({name: table[name] for name in readable}, table.n_rows)
    step = table.n_rows // _SAMPLE
    return chosen.take(slice(None, None, step | 1)) if step > 1 else chosen


def against_model(
    features: Sequence[Feature], table: Table, enough: int = ENOUGH, most_blanks: float = 0.05
) -> Iterator[Finding]:
    """Blanks are refused only if training had `most_blanks` or fewer: beyond that, one of its sites
    may have had no values."""
    for name in (its.name for its in features if its.usual and its.usual.is_replaced):
        if fold(name) not in table.known.replaced:
            remedy = "give --study, or in Python study.apply(table)"
            yield Finding(
                name, f"was derived by a study in training. Unless it has been here, {remedy}"
            )
    if table.n_rows < FEW and not (features := [*filter(_has_two_values, features)]):
        return
    sample = sample_of(table, [f.name for f in features if f.kind != "empty"])
    for feature in features:
        if feature.name not in sample:
            continue
        name, column, usual = feature.name, sample[feature.name], feature.measured or Usual()
        blanks = np.count_nonzero(column.missing()) / sample.n_rows
        can_refuse = bool(feature.measured) and sample.n_rows >= enough
        if sample.n_rows >= enough and blanks > (usual.blanks + 0.5 if feature.measured else 0.99):
            refuses = bool(can_refuse and blanks > 0.9 and usual.blanks <= most_blanks)
            yield Finding(
                name, "is mostly blank" + ", as it was not in training" * can_refuse, refuses
            )
        elif recoded := _recoded(name, column, _coding_in_training(feature), "training", enough):
            yield recoded
        elif feature.kind == "text":
            yield from _unknown(feature, column, enough)
        elif feature.kind == column.kind == "number":
            tally = _tally(column)
            can_refuse &= bool(tally[:_BLANKS].sum() >= enough)
            yield from _out_of_range(name, tally, usual, "in training", 0.5 if can_refuse else 1)


def _has_two_values(feature: Feature) -> bool:
    """Then a single other value is worth a warning."""
    has_two = len(feature.categories) == 2 and not feature.pools_rare
    return bool(feature.measured) and (has_two or _coding_in_training(feature) == _FLAG)


def _coding(tally: Counts) -> str | None:
    """Of a column that has, but for a few rows, only 0 and 1, 1 and 2, or -1 and 1."""
    n_minus, n_zeros, n_ones, n_twos, _ = tally[_CODES].tolist()
    most, coding = max((n_zeros, _FLAG), (n_twos, "1 and 2"), (n_minus, "-1 and 1"))
    return coding if most and most + n_ones >= 0.95 * tally[:_BLANKS].sum() else None


def _coding_in_training(feature: Feature) -> str | None:
    """As far as the model shows it. Numbers from 1 to 4 count as 1 and 2."""
    if not (usual := feature.measured):
        return None
    if feature.kind == "text":
        return _CODINGS.get(frozenset(map(_key, feature.categories[:3])))
    if feature.kind != "date" and usual.may_be_flag and 0 in usual.signs:
        return _FLAG
    others: dict[object, str] = {((1, 4), (1,)): "1 and 2", ((1, 2), (-1, 1)): "-1 and 1"}
    return others.get((usual.sizes, usual.signs))


def _recoded(
    name: str, column: Column, expected: str | None, where: str, enough: int
) -> Finding | None:
    if not expected:
        return None
    tally = _tally(column)
    if (own := _coding(tally)) in (None, expected) or _FLAG not in (own, expected):
        return None
    if own == _FLAG and not tally[_CODE_1]:  # zeros alone may be a code for missing
        return None
    return _miscoded(name, tally, own, f"in {where} {expected}", enough)


def _miscoded(name: str, tally: Counts, coding: str | None, other: str, enough: int) -> Finding:
    """Ones and twos beside some zeros or threes are more likely a count."""
    n_values = tally[:_BLANKS].sum()
    n_odd = n_values - tally[_CODE_1]
    is_clear = bool(n_values >= enough and n_odd >= FEW)
    if coding == "1 and 2":
        other += ", unless it is a count"
        is_clear &= bool(100 * (tally[_CODE_0] + tally[_CODE_3]) < n_values)
    return Finding(name, f"is coded {coding}, and {other}", is_clear, n_rows=n_odd)


def _unknown(feature: Feature, column: Column, enough: int) -> Iterator[Finding]:
    has_few = not feature.pools_rare or (feature.measured and feature.measured.has_few_values)
    text = column.as_text()
    n_values = np.count_nonzero(~text.missing())
    few = 1 if _has_two_values(feature) else FEW
    if not feature.categories or n_values < few:
        return
    rows = np.bincount(text.values[look_up(text, feature.categories, -1) < 0], minlength=1)
    # Training would have named a value that has so many rows.
    is_new = not feature.pools_rare or rows.max() >= enough
    share = rows.sum() / n_values
    if rows.sum() < few or (share <= 0.25 if has_few else share < 1 or not is_new):
        return
    # Among many categories, such as shops, a batch of new ones is to be expected.
    is_closed = feature.measured and has_few and len(feature.categories) <= _FEW_VALUES
    refuses = bool(is_closed and is_new and share > 0.5 and n_values >= enough)
    yield Finding(
        feature.name,
        f"has {'mostly' if share > 0.5 else 'many'} values that the model does not know",
        refuses,
        f"One is {text.levels[rows.argmax()][:60]!r}, and it knows {feature.categories[0][:60]!r}.",
        int(n_values),
    )


def _out_of_range(
    name: str, tally: Counts, usual: Usual, where: str, refused_share: float
) -> Iterator[Finding]:
    n_values = tally[:_BLANKS].sum()
    if usual.sizes is None or n_values < FEW:
        return
    (low, high), cells = usual.sizes, tally[:CELLS].reshape(2, _SIZES)
    if -1 in usual.signs or high > 64 * low:  # such numbers come as near to zero as they like
        low = 0

    def beyond(factor: float) -> NDArray[np.bool_]:
        return np.tile((_EDGES[:-1] >= high * factor) | (_EDGES[1:] <= low / factor), (2, 1))

    far, outside = beyond(_FAR), beyond(1)
    share = cells[far].sum() / n_values
    if -1 not in usual.signs:
        far[1] = outside[1] = True
    # A code for missing, such as -999, has no neighbours, as the tail of a distribution has.
    padded = np.pad(cells, ((0, 0), (1, 1)))
    lone = cells[far & (padded[:, :-2] + padded[:, 2:] == 0)].max(initial=0)
    if share > 0.5 or (cells[outside].sum() > 0.9 * n_values and n_values >= ENOUGH):
        refuses = bool(share > refused_share and tally[_VARIES])
        cause = "in other units" if refuses else "of another population, or in other units"
        problem = f"is mostly outside its range {where}, as if {cause}"
        yield Finding(name, problem, refuses, n_rows=n_values)
    elif lone >= max(FEW, 0.05 * n_values):
        problem = f"has values far outside its range {where}, like a code for missing"
        yield Finding(name, problem, n_rows=lone)
    elif low and 0 not in usual.signs and tally[_ZEROS] >= max(ENOUGH, 0.5 * n_values):
        yield Finding(name, f"is mostly 0, as it is not {where}, like a code for missing")


def votes_of(tally: Counts, kind: Kind, floor: int) -> Counts:
    """What a site tells the others of a column: ones and zeros, each resting on the floor."""
    votes, usual = np.zeros(VOTES, np.int64), usual_of(tally, kind, floor)
    if not usual or not usual.is_measured:
        return votes
    votes[_FILLED] = usual.blanks < 0.5
    votes[_IS_FLAG] = _coding(tally) == _FLAG and tally[_CODE_0] >= max(floor, ENOUGH)
    if kind == "text":
        cells = tally[:CELLS]
        votes[:CELLS] = cells >= max(floor, ENOUGH)
        votes[_MANY_VALUES] = votes[_FILLED] and 2 * cells @ votes[:CELLS] < cells.sum()
    elif kind == "number" and usual.sizes:
        votes[slice(*_EDGES.searchsorted(usual.sizes))] = 1
        votes[_SPREADS][_spread(tally)] = 1
        votes[_SIGNS] = [sign in usual.signs for sign in (-1, 0, 1)]
    return votes


def _spread(tally: Counts) -> int:
    return int(tally[_SPREAD] // max(tally[_VARIES], 1))


def against_others(
    name: str, kind: Kind, own: Counts, others: Counts, floor: int, is_listed: bool = False
) -> Iterator[Finding]:
    """`own` is a tally, and `others` the other sites' votes. Sites may rightly differ, so only
    numbers that are like the others' times a large factor, and other codes for a flag, are
    refused. Codes that a study lists are taken to differ."""
    enough, n_values = max(floor, ENOUGH), own[:_BLANKS].sum()
    if own[_BLANKS] > 9 * n_values and own[_BLANKS] + n_values >= enough and others[_FILLED]:
        yield Finding(name, "is mostly blank, as it is not at the other sites")
    elif n_values < enough:
        return
    elif others[_IS_FLAG] and not is_listed and (coding := _coding(own)) not in (None, _FLAG):
        yield _miscoded(name, own, coding, f"at other sites {_FLAG}", enough)
    elif kind == "text" and others[:CELLS].any() and not others[_MANY_VALUES]:
        if own[:CELLS][others[:CELLS] == 0].sum() > max(0.5 * n_values, enough):
            yield Finding(name, "has mostly values that the other sites seldom or never have")
    elif kind == "number" and len(sizes := np.flatnonzero(others[:_SIZES])):
        low, high = _EDGES[sizes[0]], _EDGES[sizes[-1] + 1]
        signs: Any = tuple(np.flatnonzero(others[_SIGNS]) - 1)
        is_alike = np.abs(np.flatnonzero(others[_SPREADS]) - _spread(own)).min(initial=99) <= _ALIKE
        is_clear = is_alike and signs == (1,) and high <= 16 * low
        usual = Usual(sizes=(low, high), signs=signs)
        found = [*_out_of_range(name, own, usual, "at the other sites", 0.9 if is_clear else 1)]
        if not found and is_alike and _is_far_smaller(own, others[:_SIZES], enough):
            problem = "has far smaller numbers than at the other sites, as if in other units"
            found = [Finding(name, problem)]
        yield from found


def _is_far_smaller(own: Counts, spans: Counts, enough: int) -> bool:
    """Times and amounts come near to zero in any unit, so only their upper ends tell. `spans` has
    the number of other sites that span each power of two."""
    lowest_end = np.argmax(np.diff(spans, append=0) < 0) + 1
    rows = own[:CELLS].reshape(2, _SIZES).sum(axis=0)
    n_near, n_at = rows[max(lowest_end - 3, 0) :].sum(), rows[lowest_end - 1 :].sum()
    # An end is a 99th centile, so a code such as 98 in a hundredth of the rows sets some sites'.
    return bool(rows.sum() >= 4 * enough and max(100 * n_near, 400 * n_at) < rows.sum())


def against_study(
    domains: Mapping[str, Domain], table: Table, enough: int = ENOUGH
) -> Iterator[Finding]:
    sample = sample_of(table, list(domains))
    for name in sample.names:
        domain, column = domains[name], sample[name]
        n_values = np.count_nonzero(~column.missing())
        if n_values < enough:
            continue
        codes = frozenset(map(_key, domain.names or map(spelt, domain.bounds)))
        if recoded := _recoded(
            name, column, _FLAG if codes == {"0", "1"} else None, "the study", enough
        ):
            yield recoded
        elif domain.categories:
            if np.count_nonzero(~as_listed(domain, column).missing()) < n_values / 2:
                yield Finding(name, "has mostly values that the study does not list", True)
        elif domain.range and column.kind == domain.kind:
            low, high = domain.range
            n_outside = np.count_nonzero(
                (column.values < low) | (column.values > high + domain.dates)
            )
            if n_outside > n_values / 2:
                yield Finding(name, "is mostly outside the study's range", True)
            elif n_outside >= max(enough, 0.05 * n_values):
                yield Finding(name, "has many values outside the study's range")


def sorted_out(
    findings: Iterable[Finding], unchecked: Collection[str]
) -> tuple[list[Finding], list[Finding]]:
    """The refusals and the warnings."""
    spared, found = set(map(fold, unchecked)), list(dict.fromkeys(findings))
    refusals = [its for its in found if its.refuses and fold(its.column) not in spared]
    return refusals, [its for its in found if its not in refusals]


def refusal(findings: Sequence[Finding], remedy: str) -> DataError:
    """`remedy` has a place for the columns' names."""
    names = ", ".join(json.dumps(its.column, ensure_ascii=False) for its in findings[:8])
    public = " ".join([*(its.sentence for its in findings[:8]), remedy.replace("...", names)])
    return DataError(public, private=findings[0].example)


def checked(features: Sequence[Feature], table: Table, unchecked: Collection[str] = ()) -> Table:
    """Rows that their owner is to predict on."""
    refusals, doubts = sorted_out(against_model(features, table), unchecked)
    if refusals:
        raise refusal(refusals, _IF_RIGHT)
    for finding in doubts:
        warnings.warn(f"{finding.sentence} {finding.example}".strip(), stacklevel=4)
    return table
