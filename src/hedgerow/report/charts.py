"""Where a chart's marks go. Places are percentages, so that a chart fits any width and its text
keeps its size."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_MAX_STEPS = 5
_RATIO_STEPS = 1.1, 1.25, 1.5, 2, 4, 10, 100


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Sequence[float]
    is_logarithmic: bool = False

    @classmethod
    def covering(cls, values: Iterable[float], least_step: float = 0) -> "Axis":
        """From one round number to another."""
        finite = [value for value in values if math.isfinite(value)] or [0.0]
        low, high = min(finite), max(finite)
        if high - low <= 1e-9 * abs(high):
            low, high = low - (abs(low) or 1) / 20, high + (abs(high) or 1) / 20
        rough = max((high - low) / (_MAX_STEPS - 1), least_step)
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * size for size in (1, 2, 5, 10) if unit * size >= rough)
        numbers = range(math.floor(low / step), math.ceil(high / step) + 1)
        ticks = [number * step for number in numbers]
        return cls(ticks[0], ticks[-1], ticks)

    @classmethod
    def logarithmic(cls, values: Sequence[float]) -> "Axis":
        return cls(min(values) / 1.5, max(values) * 1.5, values, True)

    @classmethod
    def of_ratios(cls, values: Sequence[float]) -> "Axis":
        """Logarithmic, with a tick at 1."""
        low, high = min(1, *values), max(1, *values)
        base = next((x for x in _RATIO_STEPS if high / low <= x ** (_MAX_STEPS - 1)), 1e3)
        powers = range(math.floor(math.log(low, base)), math.ceil(math.log(high, base)) + 1)
        precision = 2 if base < 2 else 3  # 0.83 reads better than 0.826
        ticks = [float(f"{base**power:.{precision}g}") for power in powers or (-1, 0, 1)]
        return cls(min(ticks[0], low), max(ticks[-1], high * 1.001), ticks, True)

    def at(self, value: float) -> float:
        scale, value = math.log if self.is_logarithmic else float, max(value, self.low)
        share = (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return round(100 * min(max(share, 0), 1), 2)

    def marks(self) -> list[tuple[float, str]]:
        return [(self.at(tick), _short(tick)) for tick in self.ticks]


class Series(NamedTuple):
    name: str
    points: Sequence[tuple[float, float]]
    is_reference: bool = False  # dashed and grey
    has_dots: bool = False
    whiskers: Sequence[tuple[float, float]] = ()  # an interval for each point


class Plot(NamedTuple):
    x_title: str
    y_title: str
    x: Axis
    y: Axis
    series: Sequence[Series]

    @classmethod
    def of(cls, x_title: str, y_title: str, series: Sequence[Series], x: Axis) -> "Plot":
        heights = [y for line in series for _, y in line.points]
        heights += [end for line in series for whisker in line.whiskers for end in whisker]
        return cls(x_title, y_title, x, Axis.covering(heights), series)

    def path(self, series: Series) -> str:
        return self._path(series.points)

    def band(self, series: Series) -> str:
        """Around its intervals."""
        lows, highs = zip(*series.whiskers, strict=True)
        places = [x for x, _ in series.points]
        return self._path(zip([*places, *places[::-1]], [*lows, *highs[::-1]], strict=True))

    def _path(self, points: Iterable[tuple[float, float]]) -> str:
        finite = [(x, y) for x, y in points if math.isfinite(y)]
        return " ".join(f"{self.x.at(x)},{100 - self.y.at(y):.2f}" for x, y in finite)


class ForestLine(NamedTuple):
    name: str
    value: float
    low: float | None
    high: float | None
    p_value: float | None = None


class Forest(NamedTuple):
    """A forest plot, with a line at `mark`."""

    lines: Sequence[ForestLine]
    axis: Axis
    mark: float

    @classmethod
    def of(cls, lines: Sequence[ForestLine], mark: float, are_ratios: bool = False) -> "Forest":
        ends = [x for line in lines for x in (line.value, line.low, line.high) if x is not None]
        if not are_ratios:
            return cls(lines, Axis.covering([mark, *ends]), mark)
        # One wide interval, as of a spline or a rare level, must not squeeze the rest to a point.
        return cls(lines, Axis.of_ratios([min(max(x, 0.01), 100) for x in ends]), mark)


def by_round(y_title: str, series: Sequence[Series]) -> Plot | None:
    rounds = [x for line in series for x, _ in line.points]
    if len(set(rounds)) < 2:
        return None
    return Plot.of("round of training", y_title, series, Axis.covering([0, *rounds], least_step=1))


def digits(value: float | None) -> str:
    """Three of them. Trailing zeros stay, as in journals, but only to the third decimal."""
    if value is None or abs(value) < 0.1:
        return "" if value is None else f"{value + 0.0:.3g}"
    return f"{value:,.0f}" if 99.95 <= abs(value) < 1e12 else f"{value:#.3g}"


def _short(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size * 10 <= abs(value) < 1e12:
            return f"{value / size:.6g}{suffix}"
    return f"{value:.6g}"
