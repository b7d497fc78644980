"""Running a site's independent searches side by side, so that their hidden sums share exchanges."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from queue import SimpleQueue
from typing import Any, cast

from hedgerow.errors import ProtocolError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.secure_sum import Form

Task = Callable[[SiteChannel], Any]


class _Lane:
    """A task's stand-in for the channel. It can only take hidden sums."""

    def __init__(self, coordinator: SiteChannel) -> None:
        self.floor, self.coordinates = coordinator.floor, coordinator.coordinates
        self.asked: SimpleQueue[tuple[tuple[Form, Any], ...] | None] = SimpleQueue()
        self.answers: SimpleQueue[list[Any] | None] = SimpleQueue()

    def hidden_total(self, *parts: tuple[Form, Any]) -> list[Any]:
        self.asked.put(parts)
        if (totals := self.answers.get()) is None:
            raise ProtocolError("The job is over.")
        return totals

    def run(self, task: Task) -> Any:
        try:
            return task(cast(SiteChannel, self))
        finally:
            self.asked.put(None)


def side_by_side(coordinator: SiteChannel, *tasks: Task) -> list[Any]:
    """The tasks' results. The first to fail ends them all."""
    lanes = [_Lane(coordinator) for _ in tasks]
    with ThreadPoolExecutor(len(tasks)) as threads:
        running = {
            lane: threads.submit(lane.run, its) for lane, its in zip(lanes, tasks, strict=True)
        }
        try:
            waiting = lanes
            while waiting:
                asked = {}
                for lane in waiting:
                    if (parts := lane.asked.get()) is None:
                        running[lane].result()
                    else:
                        asked[lane] = parts
                if waiting := list(asked):
                    joined = [part for parts in asked.values() for part in parts]
                    totals = iter(coordinator.hidden_total(*joined))
                    for lane, parts in asked.items():
                        lane.answers.put(list(islice(totals, len(parts))))
        finally:
            for lane in lanes:
                lane.answers.put(None)
    return [future.result() for future in running.values()]
