"""Copies of a protocol that run side by side, and share its round trips.

`in_lockstep` does that for hidden totals alone. Here each copy has a counterpart at the
coordinator, which may be asked to solve and to deal shares. A copy has a thread, but only one
thread runs at a time, in a fixed order, so that all sites draw their common keys alike.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from hedgerow.errors import ProtocolError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.messages import Message, decode, encode, require
from hedgerow.federation.secure_sum import Form
from hedgerow.federation.wire import MAX_MESSAGE_BYTES

Parts = tuple[tuple[Form, Any], ...]
Result = TypeVar("Result")


class Bundle(Message):
    """Each lane's messages."""

    lanes: list[list[bytes]]


class _Lane:
    """A task's stand-in for the channel. What takes no round trip is passed on to it."""

    _PASSED_ON = ("name", "names", "floor", "notes", "coordinates")
    _PASSED_ON += ("once", "anywhere", "together", "common_key", "total")  # type: ignore[assignment]

    def __init__(self, channel: SiteChannel | CoordinatorChannel, task: Callable[[Any], Any]):
        self._channel = channel
        self.result: Any = None
        self.is_done = False
        self.heard, self.heard_alone = deque[bytes](), deque[bytes]()
        self.said: list[tuple[str | None, bytes]] = []  # each to one site, or to all
        self.contributed: list[Parts] = []
        self.hidden: Any = None  # the parts of a total that the task awaits, and then the total
        self._go: SimpleQueue[bool] = SimpleQueue()
        self._stopped: SimpleQueue[BaseException | None] = SimpleQueue()
        Thread(target=self._run, args=(task,), daemon=True).start()

    def __getattr__(self, name: str) -> Any:
        if name not in self._PASSED_ON:
            raise AttributeError(name)
        return getattr(self._channel, name)

    def advance(self) -> None:
        """Run the task until it must wait."""
        if not self.is_done:
            self._go.put(True)
            if error := self._stopped.get():
                raise error

    def cancel(self) -> None:
        self._go.put(False)

    def conclude(self, message: Message) -> None:
        self.said.append((None, encode(message)))

    def tell(self, name: str, message: Message) -> None:
        self.said.append((name, encode(message)))

    def receive(self, *kinds: Any, limit: int = 0) -> Any:
        return self._next(self.heard, kinds)

    def receive_own(self, kind: Any, limit: int = 0) -> Any:
        return self._next(self.heard_alone, (kind,))

    broadcast, conclusion = conclude, receive

    def contribute(self, *parts: tuple[Form, Any]) -> None:
        self.contributed.append(parts)

    def hidden_total(self, *parts: tuple[Form, Any]) -> Any:
        self.hidden = parts
        self._wait()
        totals, self.hidden = self.hidden, None
        return totals

    def _next(self, messages: deque[bytes], kinds: Sequence[Any]) -> Any:
        while not messages:
            self._wait()
        return decode(messages.popleft(), *kinds)

    def _wait(self) -> None:
        self._stopped.put(None)
        if not self._go.get():
            raise ProtocolError("The job is over.")

    def _run(self, task: Callable[[Any], Any]) -> None:
        try:
            self.result = task(self) if self._go.get() else None
        except BaseException as error:
            self._stopped.put(error)
        else:
            self.is_done = True
            self._stopped.put(None)


@contextmanager
def _lanes(channel: Any, tasks: Sequence[Callable[[Any], Any]]) -> Iterator[list[_Lane]]:
    lanes = [_Lane(channel, task) for task in tasks]
    try:
        yield lanes
    finally:
        for lane in lanes:
            lane.cancel()


def _bundle(lanes: Sequence[_Lane], addressee: str | None = None) -> Bundle:
    return Bundle([[body for to, body in lane.said if to == addressee] for lane in lanes])


def _deliver(bundle: Bundle, queues: Sequence[deque[bytes]]) -> None:
    require(len(bundle.lanes) == len(queues), "a bundle has the wrong number of lanes")
    for queue, bodies in zip(queues, bundle.lanes, strict=True):
        queue.extend(bodies)


def coordinate_lanes(
    sites: CoordinatorChannel, tasks: Sequence[Callable[[CoordinatorChannel], Any]]
) -> None:
    """Each task serves the sites' task of the same place in `serve_lanes`."""
    with _lanes(sites, tasks) as lanes:
        while not all(lane.is_done for lane in lanes):
            bundle = sites.conclusion(Bundle)
            require(any(bundle.lanes), "a bundle is empty")
            _deliver(bundle, [lane.heard for lane in lanes])
            for lane in lanes:
                lane.advance()
            if any(lane.said for lane in lanes):
                sites.broadcast(_bundle(lanes))
                for name in sites.names:
                    sites.tell(name, _bundle(lanes, name))
            for lane in lanes:
                lane.said.clear()


def serve_lanes(
    coordinator: SiteChannel, tasks: Sequence[Callable[[SiteChannel], Result]]
) -> list[Result]:
    """The tasks' results. The first to fail ends them all."""
    with _lanes(coordinator, tasks) as lanes:
        while True:
            for lane in lanes:
                lane.advance()
            if summing := [lane for lane in lanes if lane.hidden is not None]:
                parts = [part for lane in summing for part in lane.hidden]
                totals = iter(coordinator.hidden_total(*parts))
                for lane in summing:
                    lane.hidden = list(islice(totals, len(lane.hidden)))
                continue
            require(any(lane.said for lane in lanes), "a request was not answered")
            coordinator.conclude(_bundle(lanes))
            for lane in lanes:
                for own in lane.contributed:
                    coordinator.contribute(*own)
                lane.said, lane.contributed = [], []
            if all(lane.is_done for lane in lanes):
                return [lane.result for lane in lanes]
            common = coordinator.receive(Bundle, limit=MAX_MESSAGE_BYTES)
            _deliver(common, [lane.heard for lane in lanes])
            alone = coordinator.receive_own(Bundle, MAX_MESSAGE_BYTES)
            _deliver(alone, [lane.heard_alone for lane in lanes])
