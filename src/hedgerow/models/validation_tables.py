"""The result of a validation: figures with intervals, gaps between groups, and curves."""

from collections.abc import Sequence
from itertools import combinations
from math import exp, floor, hypot, isfinite, log10
from statistics import NormalDist
from typing import Any, Literal

import msgspec

from hedgerow.data.write import as_frame
from hedgerow.errors import SettingError

Z = NormalDist().inv_cdf(0.975)
TableName = Literal["metrics", "gaps", "calibration", "decision"]
SHARES = ("auc", "accuracy", "concordance", "within_site_concordance")  # lie between 0 and 1
POSITIVE = ("observed_over_expected", "brier", "log_loss", "rmse", "mae", "deviance")


class Row(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    group: str | None = None  # None for all the rows
    outcome: str | None = None  # the class that is set against the rest, if there are many


class Figure(Row, frozen=True, kw_only=True):
    """A metric, with its 95% interval from `low` to `high` if it has a standard error."""

    metric: str
    estimate: int | float
    standard_error: float | None = None
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, metric: str, estimate: float, variance: float, is_coarse: bool = False) -> "Figure":
        """With Wald's interval. Digits that sampling error makes idle are dropped: they depend on
        the order of the sums, and could tell of single rows. If `is_coarse`, all are that lie below
        a hundredth of the error."""
        estimate = float(estimate)
        if not (variance > 0 and isfinite(variance)):
            return cls(metric=metric, estimate=significant(estimate, 4 if is_coarse else 10))
        error = significant(variance**0.5, 3 if is_coarse else 7)
        places = (2 if is_coarse else 6) - floor(log10(error))
        estimate = round(estimate, places) + 0.0
        low, high = estimate - Z * error, estimate + Z * error
        if metric in SHARES:
            low, high = max(low, 0.0), min(high, 1.0)
        elif metric in POSITIVE and estimate > error / 100:
            low, high = (estimate * exp(sign * Z * error / estimate) for sign in (-1, 1))
        low, high = round(low, places), round(high, places)
        return cls(metric=metric, estimate=estimate, standard_error=error, low=low, high=high)


class Gap(Row, frozen=True, kw_only=True):
    """A metric in `group` less the same in the group that it is set `against`."""

    against: str
    metric: str
    estimate: float
    standard_error: float
    low: float
    high: float


class Bin(Row, frozen=True, kw_only=True):
    """A point of the calibration curve: two means, and the observed one's 95% interval."""

    rows: int
    predicted: float
    observed: float
    low: float
    high: float


class Benefit(Row, frozen=True, kw_only=True):
    """A point of the decision curve, for treating those whose risk is above the threshold."""

    threshold: float
    net_benefit: float
    treat_all: float
    treat_none: float = 0.0


class Validation(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How well a model does. Each row of its tables names its `group`, or None for all the rows.

    Attributes
    ----------
    figures : list of Figure
        Each `metric` with its `estimate`, `standard_error`, and 95% interval from `low` to `high`.
    calibration_curve : list of Bin
        In bins of predictions: the `rows`, and the mean `predicted` and `observed`.
    decision_curve : list of Benefit
        At each `threshold` of risk: the `net_benefit`, and that of `treat_all` and `treat_none`.
    notes : list of str
        What was merged, left out or made rough.
    """

    figures: list[Figure] = []
    calibration_curve: list[Bin] = []
    decision_curve: list[Benefit] = []
    notes: list[str] = []

    @property
    def groups(self) -> list[str]:
        """The groups' names."""
        return list(dict.fromkeys(f.group for f in self.figures if f.group is not None))

    @property
    def gaps(self) -> list[Gap]:
        """For each metric and each two groups, the difference with its interval."""
        alike: dict[tuple[str | None, str], list[tuple[str, float, float]]] = {}
        for f in self.figures:
            if f.group is not None and f.standard_error:
                entry = f.group, f.estimate, f.standard_error
                alike.setdefault((f.outcome, f.metric), []).append(entry)
        gaps = []
        for (outcome, metric), entries in alike.items():
            for (against, base, base_error), (group, value, error) in combinations(entries, 2):
                figure = Figure.of("gap", value - base, hypot(error, base_error) ** 2)
                fields = msgspec.structs.asdict(figure)
                fields.update(group=group, against=against, outcome=outcome, metric=metric)
                gaps.append(Gap(**fields))
        return gaps

    def metrics(self, group: str | None = None, outcome: Any = None) -> dict[str, float]:
        """As `evaluate` gives them: by name, with the interval's ends as `_low` and `_high`.

        Parameters
        ----------
        group : str, optional
            One of `groups`. By default, all the rows.
        outcome : optional
            Of more than two classes, the one to set against the rest.
        """
        place, found = (group, None if outcome is None else str(outcome)), {}
        for f in self.figures:
            if (f.group, f.outcome) == place:
                found[f.metric] = f.estimate
                if f.low is not None and f.high is not None:
                    found |= {f"{f.metric}_low": f.low, f"{f.metric}_high": f.high}
        if not found:
            raise SettingError(f"There are no figures for the group {group!r}, class {outcome!r}.")
        return found

    def columns(self, table: TableName = "metrics") -> dict[str, list[Any]]:
        """One of the tables, for a data frame or a file.

        Parameters
        ----------
        table : {"metrics", "gaps", "calibration", "decision"}, default="metrics"
        """
        tables: dict[str, tuple[type[Row], str]] = {
            "metrics": (Figure, "figures"),
            "gaps": (Gap, "gaps"),
            "calibration": (Bin, "calibration_curve"),
            "decision": (Benefit, "decision_curve"),
        }
        if table not in tables:
            raise SettingError(f"There is no table {table!r}. Choose from {', '.join(tables)}.")
        return columns_of(tables[table][0], getattr(self, tables[table][1]))

    def to_frame(self, table: TableName = "metrics") -> Any:
        """One of the tables, as a pandas frame.

        Parameters
        ----------
        table : {"metrics", "gaps", "calibration", "decision"}, default="metrics"
        """
        return as_frame(self.columns(table))


def columns_of(kind: type[msgspec.Struct], rows: Sequence[Any]) -> dict[str, list[Any]]:
    """Without `group` and `outcome` if no row has one."""
    columns = {name: [getattr(row, name) for row in rows] for name in kind.__struct_fields__}
    idle = [name for name in Row.__struct_fields__ if set(columns.get(name, ())) <= {None}]
    return {name: values for name, values in columns.items() if name not in idle}


def significant(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")
