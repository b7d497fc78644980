"""A Kaplan-Meier curve, as it is released."""

from typing import Any

import msgspec
import numpy as np


class Curve(msgspec.Struct, forbid_unknown_fields=True):
    """For each step: the time at which it ends, the survival then, and a 95% interval. The rows at
    risk are those that fail in the step or are still followed at its end."""

    time: list[float]
    at_risk: list[int]
    events: list[int]
    survival: list[float]
    low: list[float]
    high: list[float]
    median: float | None  # None if more than half survive
    start: float  # of the first step
    mean_time: list[float]  # roughly, of each step's fall
    notes: list[str] = []  # on what was left out, or made rough

    def __post_init__(self) -> None:
        columns = self.at_risk, self.events, self.survival, self.low, self.high, self.mean_time
        if not self.time or any(len(its) != len(self.time) for its in columns):
            raise ValueError("The curve's columns do not suit its times")

    def at(self, times: Any) -> Any:
        """The chance of surviving beyond a time, or beyond each of several. Within a step it is
        interpolated, by two lines that keep the mean time of the step's fall."""
        times, ends = np.asarray(times), np.array([self.start, *self.time, np.inf])
        step = np.searchsorted(self.time, times, "right")
        levels = np.array([1.0, *self.survival, self.survival[-1]])
        with np.errstate(divide="ignore", invalid="ignore"):
            span = ends[step + 1] - ends[step]
            way = np.clip((times - ends[step]) / span, 0, 1)
            bend = (np.append(self.mean_time, np.inf)[step] - ends[step]) / span
            fallen = np.where(
                way < bend, way * (1 - bend) / bend, 1 - (1 - way) * bend / (1 - bend)
            )
        return levels[step] + np.nan_to_num(fallen) * (levels[step + 1] - levels[step])
