"""Data checks: finding a column that is mostly unknown, newly blank, miscoded or out of range.

A column is compared with its profile from training, with the other sites' columns, or with a study.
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
from hedgerow.data.encoding import ColumnProfile, Feature, as_float32, look_up
from hedgerow.data.fingerprint import hash_texts
from hedgerow.data.schema import Domain
from hedgerow.data.source import ReadOptions, TrainedFormat, declared
from hedgerow.data.table import Column, Kind, Table, fold, format_value
from hedgerow.data.values import is_numeral, truth, unpadded
from hedgerow.errors import DataError
from hedgerow.native import in_parallel, kernel

Counts = NDArray[np.int64]
MIN_ROWS = 20  # rows, to refuse a column or to judge its blanks
MIN_WARNING_ROWS = 5  # rows, to warn of its values
_FEW_VALUES = 32
_SAMPLE = 2000  # rows are enough to tell a share
_BLANK_SHARES = (0.0, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75)
_FAR = 4  # times beyond the profile's magnitudes
# A histogram has 128 cells, for the hashes of text or for the signs and powers of two of numbers.
_SIZES, CELLS, _SMALLEST = 64, 128, -24
_ZEROS, _BLANKS, _MONTH_FIRST, _DAY_FIRST, _VARIES, _SPREAD = range(CELLS, CELLS + 6)
_CODE_MINUS_1, _CODE_0, _CODE_1, _CODE_2, _CODE_3, WIDTH = range(_SPREAD + 1, _SPREAD + 7)
_CODES = slice(_CODE_MINUS_1, WIDTH)  # the rows of each
POOLED = slice(_VARIES)  # the part of a histogram that `profile_of` needs
# Indicators have the same cells. For numbers they are magnitudes, then spreads, then three signs.
_SPREADS, _SIGNS = slice(_SIZES, CELLS - 3), slice(CELLS - 3, CELLS)
_FILLED, _MANY_VALUES, _IS_FLAG, N_INDICATORS = range(CELLS, CELLS + 4)
_CODE_CELLS = {str(code): code % CELLS for code in range(-9, 100)}
_STEPS, _ALIKE = 4, 3  # spreads go in four steps to a doubling, and are alike within three
_EDGES = 2.0 ** np.arange(_SMALLEST, _SMALLEST + _SIZES + 1)
_FLAG = "0 and 1"
_CODINGS = {frozenset(text.split(" and ")): text for text in (_FLAG, "1 and 2", "-1 and 1")}
UNMEASURED = ColumnProfile(is_measured=False)
_IF_RIGHT = (
    "Correct the table, or if it is right, give --study a file with `unchecked = [...]`, or in "
    "Python call `model.uncheck(...)`."
)

Mask = NDArray[np.bool_]
MOST_CLASSES = 32  # that are compared
_MOST_CODINGS = 3  # more groups of classes than this are taken for sites that specialise


class Finding(NamedTuple):
    """`problem` continues a sentence that starts with the column's name, and quotes no cell."""

    column: str
    problem: str
    refuses: bool = False
    example: str = ""  # for the table's owner alone
    n_rows: float = np.inf  # that it concerns, if they may be fewer than the floor

    @property
    def sentence(self) -> str:
        return f"Column {self.column!r} {self.problem}."


def histograms(table: Table, names: Sequence[str]) -> Counts:
    """A (columns, WIDTH) array of histograms, which is additive over a site's shards."""
    found: dict[str, Counts] = {}
    for batch in by_columns(table, names):
        columns = [batch[name] for name in batch.names]
        found.update(zip(map(fold, batch.names), in_parallel(_with_spread, columns), strict=True))
    return np.array([found[fold(name)] for name in names], np.int64).reshape(-1, WIDTH)


def cells_of(texts: Iterable[str]) -> NDArray[np.intp]:
    """Each text's histogram cell: by a hash, except that flags and small codes never collide."""
    keys = list(map(_key, texts))
    cells = (hash_texts(keys) % CELLS).tolist()
    return np.array(list(map(_CODE_CELLS.get, keys, cells)), np.intp)


def _key(text: str) -> str:
    return unpadded(text) if (flag := truth(text)) is None else str(int(flag))


def _histogram(column: Column) -> Counts:
    hist = np.zeros(WIDTH, np.int64)
    if column.kind == "text":
        rows = np.bincount(column.values + 1, minlength=len(column.levels) + 1)
        np.add.at(hist, cells_of(column.levels), rows[1:])
        hist[_BLANKS] = rows[0]
        keys = np.array(list(map(_key, column.levels[:_FEW_VALUES])), object)
        hist[_CODES] = [rows[1 : len(keys) + 1][keys == str(code)].sum() for code in range(-1, 4)]
    else:
        _count_numbers(as_float32(column.values).view(np.uint32), hist)
    if column.day_first is not None:
        hist[_MONTH_FIRST + column.day_first] = 1
    return hist


def _with_spread(column: Column) -> Counts:
    """Adds the winsorised standard deviation of log magnitudes, which is the same in any unit."""
    hist = _histogram(column)
    if hist[_VARIES]:
        sizes = np.sort(np.abs(column.values[:: len(column.values) // _SAMPLE | 1]))
        logs = np.log2(sizes[(sizes > 0) & (sizes < np.inf)], dtype=np.float64)
        if outer := len(logs) // 20:
            spread = np.clip(logs, logs[outer], logs[-1 - outer]).std()
            hist[_SPREAD] = _STEPS * np.log2(np.clip(spread * 2**10, 1, 2**14))
    return hist


@kernel
def _count_numbers(floats: NDArray[np.uint32], hist: Counts) -> None:
    first = -1
    for word in floats:
        bits: Any = np.int64(word)
        size = bits & 0x7FFFFFFF
        if size > 0x7F800000:
            hist[_BLANKS] += 1
            continue
        if first < 0:
            first = bits
        elif bits != first:
            hist[_VARIES] = 1
        if size in (0, 0x3F800000) or bits in (0x40000000, 0x40400000):  # 0, 1 or -1; 2 or 3
            code = (size > 0) + (size > 0x3F800000) + (size > 0x40000000)
            hist[_CODE_0 + (-1 if bits == 0xBF800000 else code)] += 1
        power = min(max(int(size >> 23) - 127 - _SMALLEST, 0), _SIZES - 1)
        hist[_ZEROS if size == 0 else power + _SIZES * (bits >> 31)] += 1


def profile_of(hist: Counts, kind: Kind, floor: int) -> ColumnProfile | None:
    """Coarsen a histogram to a profile. None if there are too few rows."""
    floor, cells = max(floor, MIN_ROWS), hist[:CELLS]
    n_blanks, n_values = hist[_BLANKS], hist[:_BLANKS].sum()
    orders = np.flatnonzero(hist[_MONTH_FIRST : _DAY_FIRST + 1])
    day_first = bool(orders[0]) if len(orders) == 1 else None
    if n_blanks + n_values < 2 * floor:
        return None if day_first is None else ColumnProfile(day_first=day_first, is_measured=False)
    share = 1 if n_values < floor else n_blanks / (n_blanks + n_values) * (n_blanks >= floor)
    blanks = max(step for step in _BLANK_SHARES if step <= share)
    if kind == "date":
        return ColumnProfile(blanks, day_first=day_first)
    if kind == "text":
        common = np.sort(cells[cells >= 2 * floor])[-_FEW_VALUES:].sum()
        return ColumnProfile(blanks, has_few_values=bool(common >= max(0.8 * n_values, 1)))
    by_sign = {-1: cells[_SIZES:].sum(), 0: hist[_ZEROS], 1: cells[:_SIZES].sum()}
    signs: Any = tuple(sign for sign in (-1, 0, 1) if by_sign[sign] >= floor)
    running, sizes = np.cumsum(cells[:_SIZES] + cells[_SIZES:]), None
    if running[-1] >= 2 * floor:
        outer = max(floor, running[-1] // 100)
        low, high = running.searchsorted([outer, running[-1] - outer + 1]).tolist()
        if low > 0 and high < _SIZES - 1 and _is_informative(running, low, high, floor):
            sizes = float(_EDGES[low]), float(_EDGES[high + 1])
    return ColumnProfile(blanks, sizes, signs)


def _is_informative(running: Counts, low: int, high: int, floor: int) -> bool:
    """False if trimming `floor` rows from each end of a short column may leave only its median."""
    n_outside = running[low - 1] + running[-1] - running[high]
    return bool(running[-1] >= 4 * floor or n_outside < floor)


def local_profiles(table: Table, names: Sequence[str], floor: int) -> dict[str, ColumnProfile]:
    """The profiles of one site's own columns, by folded name."""
    pairs = zip(names, histograms(table, names), strict=True)
    found = {fold(n): profile_of(hist, table[n].kind, floor) for n, hist in pairs}
    return mark_replaced({name: profile for name, profile in found.items() if profile}, table)


def mark_replaced(profiles: Mapping[str, ColumnProfile], table: Table) -> dict[str, ColumnProfile]:
    """Mark the columns that the study has replaced. `profiles` is by folded name."""
    old = {n: profiles.get(n, UNMEASURED) for n in table.metadata.replaced if n in table}
    return {**profiles, **{n: replace(profile, is_replaced=True) for n, profile in old.items()}}


def with_profiles(
    features: Iterable[Feature], profiles: Mapping[str, ColumnProfile]
) -> tuple[Feature, ...]:
    """Attach `profiles`, by folded name. A feature keeps its profile from an earlier model."""
    return tuple(replace(f, usual=f.usual or profiles.get(fold(f.name), UNSET)) for f in features)


def as_declared(
    profile: ColumnProfile | None, kind: Kind, read: ReadOptions
) -> ColumnProfile | None:
    """The profile with those read options that apply to a column of this kind."""
    profile = profile or UNMEASURED
    is_open = kind == "date" and profile.day_first is None
    profile = replace(
        profile,
        missing=read.missing,
        decimal=read.decimal if kind == "number" else None,
        day_first=read.day_first if is_open else profile.day_first,
    )
    return None if profile == UNMEASURED else profile


def common_options(declarations: Sequence[ReadOptions | ColumnProfile]) -> ReadOptions:
    """The options that every site declares. One's missing-value code may be a value at another."""
    first = declarations[0]
    shared = set.intersection(*(set(map(format_value, site.missing)) for site in declarations))
    return ReadOptions(
        decimal=first.decimal if len({site.decimal for site in declarations}) == 1 else None,
        day_first=first.day_first if len({site.day_first for site in declarations}) == 1 else None,
        missing=tuple(code for code in first.missing if format_value(code) in shared),
    )


def as_trained(source: Any, features: Sequence[Feature]) -> Any:
    """The source, with training's formats as defaults."""
    if not features:
        return source
    stored = [feature.usual or UNMEASURED for feature in features]
    pairs = zip(features, stored, strict=True)
    trained = {f.name: TrainedFormat(f.kind, p.day_first, p.decimal) for f, p in pairs}
    source = declared(source, trained=trained)
    codes = dict.fromkeys([*source.options.missing, *common_options(stored).missing])
    source.options = replace(source.options, missing=tuple(codes))
    return source


def sample_of(table: Table, names: Sequence[str]) -> Table:
    """Evenly spaced rows of the columns that can be read."""
    readable = [name for name in names if name in table and isinstance(table.stored(name), Column)]
    chosen = Table({name: table[name] for name in readable}, table.n_rows)
    step = table.n_rows // _SAMPLE
    return chosen.take(slice(None, None, step | 1)) if step > 1 else chosen


def against_model(
    features: Sequence[Feature], table: Table, min_rows: int = MIN_ROWS, most_blanks: float = 0.05
) -> Iterator[Finding]:
    """Drift from training. Blanks are refused only if their share in training was at most
    `most_blanks`: beyond that, one of its sites may have had no values."""
    for name in (f.name for f in features if f.usual and f.usual.is_replaced):
        if fold(name) not in table.metadata.replaced:
            remedy = "give --study, or in Python study.apply(table)"
            problem = f"was derived by a study in training. Unless it has been here, {remedy}"
            yield Finding(name, problem)
    if table.n_rows < MIN_WARNING_ROWS and not (features := [*filter(_has_two_values, features)]):
        return
    sample = sample_of(table, [f.name for f in features if f.kind != "empty"])
    for feature in features:
        if feature.name not in sample:
            continue
        name, column = feature.name, sample[feature.name]
        profile = feature.measured or ColumnProfile()
        blanks = np.count_nonzero(column.missing()) / sample.n_rows
        can_refuse = bool(feature.measured) and sample.n_rows >= min_rows
        limit = profile.blanks + 0.5 if feature.measured else 0.99
        if sample.n_rows >= min_rows and blanks > limit:
            refuses = bool(can_refuse and blanks > 0.9 and profile.blanks <= most_blanks)
            problem = "is mostly blank" + ", as it was not in training" * can_refuse
            yield Finding(name, problem, refuses)
        elif recoded := _recoded(name, column, _coding_in_training(feature), "training", min_rows):
            yield recoded
        elif feature.kind == "text":
            yield from _unknown(feature, column, min_rows)
        elif feature.kind == column.kind == "number":
            hist = _histogram(column)
            can_refuse &= bool(hist[:_BLANKS].sum() >= min_rows)
            yield from _out_of_range(name, hist, profile, "in training", 0.5 if can_refuse else 1)


def _has_two_values(feature: Feature) -> bool:
    """Whether it was binary in training, so that a single other value deserves a warning."""
    has_two = len(feature.categories) == 2 and not feature.pools_rare
    return bool(feature.measured) and (has_two or _coding_in_training(feature) == _FLAG)


def _coding(hist: Counts) -> str | None:
    """Which of `_CODINGS` 95% of a column's values follow, if any."""
    n_minus, n_zeros, n_ones, n_twos, _ = hist[_CODES].tolist()
    most, coding = max((n_zeros, _FLAG), (n_twos, "1 and 2"), (n_minus, "-1 and 1"))
    return coding if most and most + n_ones >= 0.95 * hist[:_BLANKS].sum() else None


def _coding_in_training(feature: Feature) -> str | None:
    """`_coding`, as far as the profile shows it. Numbers from 1 to 4 count as 1 and 2."""
    if not (profile := feature.measured):
        return None
    if feature.kind == "text":
        return _CODINGS.get(frozenset(map(_key, feature.categories[:3])))
    if feature.kind != "date" and profile.may_be_flag and 0 in profile.signs:
        return _FLAG
    others: dict[object, str] = {((1, 4), (1,)): "1 and 2", ((1, 2), (-1, 1)): "-1 and 1"}
    return others.get((profile.sizes, profile.signs))


def _recoded(
    name: str, column: Column, expected: str | None, where: str, min_rows: int
) -> Finding | None:
    if not expected:
        return None
    hist = _histogram(column)
    if (own := _coding(hist)) in (None, expected) or _FLAG not in (own, expected):
        return None
    if own == _FLAG and not hist[_CODE_1]:  # zeros alone may be a code for missing
        return None
    return _miscoded(name, hist, own, f"in {where} {expected}", min_rows)


def _miscoded(name: str, hist: Counts, coding: str | None, other: str, min_rows: int) -> Finding:
    """Ones and twos beside some zeros or threes are more likely a count."""
    n_values = hist[:_BLANKS].sum()
    n_odd = n_values - hist[_CODE_1]
    is_clear = bool(n_values >= min_rows and n_odd >= MIN_WARNING_ROWS)
    if coding == "1 and 2":
        other += ", unless it is a count"
        is_clear &= bool(100 * (hist[_CODE_0] + hist[_CODE_3]) < n_values)
    return Finding(name, f"is coded {coding}, and {other}", is_clear, n_rows=n_odd)


def _unknown(feature: Feature, column: Column, min_rows: int) -> Iterator[Finding]:
    has_few = not feature.pools_rare or (feature.measured and feature.measured.has_few_values)
    text = column.as_text()
    n_values = np.count_nonzero(~text.missing())
    few = 1 if _has_two_values(feature) else MIN_WARNING_ROWS
    if not feature.categories or n_values < few:
        return
    rows = np.bincount(text.values[look_up(text, feature.categories, -1) < 0], minlength=1)
    # Training would have named a value that has so many rows.
    is_new = not feature.pools_rare or rows.max() >= min_rows
    share = rows.sum() / n_values
    if rows.sum() < few or (share <= 0.25 if has_few else share < 1 or not is_new):
        return
    # Among many categories, such as shops, a batch of new ones is to be expected.
    is_closed = feature.measured and has_few and len(feature.categories) <= _FEW_VALUES
    refuses = bool(is_closed and is_new and share > 0.5 and n_values >= min_rows)
    yield Finding(
        feature.name,
        f"has {'mostly' if share > 0.5 else 'many'} values that the model does not know",
        refuses,
        f"One is {text.levels[rows.argmax()][:60]!r}, and it knows {feature.categories[0][:60]!r}.",
        int(n_values),
    )


def _out_of_range(
    name: str, hist: Counts, profile: ColumnProfile, where: str, refused_share: float
) -> Iterator[Finding]:
    n_values = hist[:_BLANKS].sum()
    if profile.sizes is None or n_values < MIN_WARNING_ROWS:
        return
    (low, high), cells = profile.sizes, hist[:CELLS].reshape(2, _SIZES)
    if -1 in profile.signs or high > 64 * low:  # such numbers come as near to zero as they like
        low = 0

    def beyond(factor: float) -> NDArray[np.bool_]:
        return np.tile((_EDGES[:-1] >= high * factor) | (_EDGES[1:] <= low / factor), (2, 1))

    far, outside = beyond(_FAR), beyond(1)
    share = cells[far].sum() / n_values
    if -1 not in profile.signs:
        far[1] = outside[1] = True
    # A code for missing, such as -999, has no neighbours, as the tail of a distribution has.
    padded = np.pad(cells, ((0, 0), (1, 1)))
    lone = cells[far & (padded[:, :-2] + padded[:, 2:] == 0)].max(initial=0)
    if share > 0.5 or (cells[outside].sum() > 0.9 * n_values and n_values >= MIN_ROWS):
        refuses = bool(share > refused_share and hist[_VARIES])
        cause = "in other units" if refuses else "of another population, or in other units"
        problem = f"is mostly outside its range {where}, as if {cause}"
        yield Finding(name, problem, refuses, n_rows=n_values)
    elif lone >= max(MIN_WARNING_ROWS, 0.05 * n_values):
        problem = f"has values far outside its range {where}, like a code for missing"
        yield Finding(name, problem, n_rows=lone)
    elif low and 0 not in profile.signs and hist[_ZEROS] >= max(MIN_ROWS, 0.5 * n_values):
        yield Finding(name, f"is mostly 0, as it is not {where}, like a code for missing")


def indicators_of(hist: Counts, kind: Kind, floor: int) -> Counts:
    """A site's 0/1 indicators for a column, which are summed by secure aggregation. Each rests on
    at least the floor's number of rows."""
    hist = _without_code(hist) if kind == "number" else hist
    indicators, profile = np.zeros(N_INDICATORS, np.int64), profile_of(hist, kind, floor)
    if not profile or not profile.is_measured:
        return indicators
    indicators[_FILLED] = profile.blanks < 0.5
    indicators[_IS_FLAG] = _coding(hist) == _FLAG and hist[_CODE_0] >= max(floor, MIN_ROWS)
    if kind == "text":
        cells = hist[:CELLS]
        indicators[:CELLS] = is_common = cells >= max(floor, MIN_ROWS)
        indicators[_MANY_VALUES] = indicators[_FILLED] and 2 * cells[is_common].sum() < cells.sum()
    elif kind == "number" and profile.sizes:
        indicators[slice(*_EDGES.searchsorted(profile.sizes))] = 1
        indicators[_SPREADS][_spread(hist)] = 1
        indicators[_SIGNS] = [sign in profile.signs for sign in (-1, 0, 1)]
    return indicators


def _without_code(hist: Counts) -> Counts:
    """Less a code such as -999 among smaller positive numbers. It would stretch this site's range
    over another site's wrong units."""
    positive, negative = map(np.flatnonzero, hist[:CELLS].reshape(2, _SIZES))
    if len(negative) == 1 and len(positive) and negative[0] > positive[-1] + 1:
        hist = hist.copy()
        hist[_SIZES + negative[0]] = 0
    return hist


def _spread(hist: Counts) -> int:
    return int(hist[_SPREAD] // max(hist[_VARIES], 1))


def against_others(
    name: str, kind: Kind, own: Counts, others: Counts, floor: int, is_listed: bool = False
) -> Iterator[Finding]:
    """Compare the histogram `own` with the sum of the other sites' indicators. Sites may rightly
    differ, so only a large scale factor and another coding of a flag are refused. Codes that a
    study lists are taken to be meant."""
    min_rows, n_values = max(floor, MIN_ROWS), own[:_BLANKS].sum()
    if own[_BLANKS] > 9 * n_values and own[_BLANKS] + n_values >= min_rows and others[_FILLED]:
        yield Finding(name, "is mostly blank, as it is not at the other sites")
    elif n_values < min_rows:
        return
    elif others[_IS_FLAG] and not is_listed and (coding := _coding(own)) not in (None, _FLAG):
        yield _miscoded(name, own, coding, f"at other sites {_FLAG}", min_rows)
    elif kind == "text" and others[:CELLS].any() and not others[_MANY_VALUES]:
        if own[:CELLS][others[:CELLS] == 0].sum() > max(0.5 * n_values, min_rows):
            yield Finding(name, "has mostly values that the other sites seldom or never have")
    elif kind == "number" and len(sizes := np.flatnonzero(others[:_SIZES])):
        low, high = _EDGES[sizes[0]], _EDGES[sizes[-1] + 1]
        signs: Any = tuple(np.flatnonzero(others[_SIGNS]) - 1)
        is_alike = np.abs(np.flatnonzero(others[_SPREADS]) - _spread(own)).min(initial=99) <= _ALIKE
        is_clear = is_alike and signs == (1,) and high <= 16 * low
        profile = ColumnProfile(sizes=(low, high), signs=signs)
        found = [*_out_of_range(name, own, profile, "at the other sites", 0.9 if is_clear else 1)]
        if not found and is_alike and _is_far_smaller(own, others[:_SIZES], min_rows):
            problem = "has far smaller numbers than at the other sites, as if in other units"
            found = [Finding(name, problem)]
        yield from found


def _is_far_smaller(own: Counts, spans: Counts, min_rows: int) -> bool:
    """Compares upper ends only, since times and amounts come near zero in any unit. `spans` has
    the number of other sites that span each power of two."""
    lowest_end = np.argmax(np.diff(spans, append=0) < 0) + 1
    rows = own[:CELLS].reshape(2, _SIZES).sum(axis=0)
    n_near, n_at = rows[max(lowest_end - 3, 0) :].sum(), rows[lowest_end - 1 :].sum()
    # An end is a 99th centile, so a code such as 98 in a hundredth of the rows sets some sites'.
    return bool(rows.sum() >= 4 * min_rows and max(100 * n_near, 400 * n_at) < rows.sum())


def against_study(
    domains: Mapping[str, Domain], table: Table, min_rows: int = MIN_ROWS
) -> Iterator[Finding]:
    sample = sample_of(table, list(domains))
    for name in sample.names:
        domain, column = domains[name], sample[name]
        n_values = np.count_nonzero(~column.missing())
        if n_values < min_rows:
            continue
        codes = frozenset(map(_key, domain.names or map(format_value, domain.bounds)))
        expected = _FLAG if codes == {"0", "1"} else None
        if recoded := _recoded(name, column, expected, "the study", min_rows):
            yield recoded
        elif domain.categories:
            if np.count_nonzero(~as_listed(domain, column).missing()) < n_values / 2:
                yield Finding(name, "has mostly values that the study does not list", True)
        elif domain.range and column.kind == domain.kind:
            low, high = domain.range
            n_outside = ((column.values < low) | (column.values > high + domain.dates)).sum()
            if n_outside > n_values / 2:
                yield Finding(name, "is mostly outside the study's range", True)
            elif n_outside >= max(min_rows, 0.05 * n_values):
                yield Finding(name, "has many values outside the study's range")


def split_findings(
    findings: Iterable[Finding], unchecked: Collection[str]
) -> tuple[list[Finding], list[Finding]]:
    """Split findings into refusals and warnings. `unchecked` columns are never refused."""
    spared, found = set(map(fold, unchecked)), list(dict.fromkeys(findings))
    refusals = [f for f in found if f.refuses and fold(f.column) not in spared]
    return refusals, [f for f in found if f not in refusals]


def refusal(findings: Sequence[Finding], remedy: str) -> DataError:
    """The error for these findings. "..." in `remedy` is replaced by the columns' names."""
    names = ", ".join(json.dumps(f.column, ensure_ascii=False) for f in findings[:8])
    public = " ".join([*(f.sentence for f in findings[:8]), remedy.replace("...", names)])
    return DataError(public, private=findings[0].example)


def checked(features: Sequence[Feature], table: Table, unchecked: Collection[str] = ()) -> Table:
    """Check rows for prediction against the model, for their owner: raise, warn or return them."""
    refusals, doubts = split_findings(against_model(features, table), unchecked)
    if refusals:
        raise refusal(refusals, _IF_RIGHT)
    for finding in doubts:
        warnings.warn(f"{finding.sentence} {finding.example}".strip(), stacklevel=4)
    return table


def codings_differ(meets: Mask, *, may_be_binary: bool = True) -> bool:
    """Whether a label seems to be coded differently at different sites, not just unevenly spread.

    `meets[i, j]` says whether some site has both classes. The classes of one coding all co-occur,
    and never with those of another, except for a shared code such as the 1 of 0/1 and 1/2.
    """
    meets = meets | np.eye(len(meets), dtype=bool)
    groups = np.unique(np.linalg.matrix_power(meets, len(meets)), axis=0).sum(axis=1)
    n_pairs, n_alone = (meets.sum() - len(meets)) // 2, np.count_nonzero(groups == 1)
    # With no cycle, no site has three classes, and each pair may be the whole label.
    if may_be_binary and 0 < n_pairs == len(meets) - len(groups):
        return bool(1 < n_pairs + n_alone <= _MOST_CODINGS)
    return bool(len(groups) <= _MOST_CODINGS and len(groups) - n_alone > 1)


def shifted(names: Sequence[str]) -> list[list[str]]:
    """Three or more integer classes, shifted by -1 and by +1. Nothing for other classes."""
    codes = list(map(unpadded, names))
    if len(codes) < 3 or not all(is_numeral(code) and "." not in code for code in codes):
        return []
    return [[str(int(code) + step) for code in codes] for step in (-1, 1)]
