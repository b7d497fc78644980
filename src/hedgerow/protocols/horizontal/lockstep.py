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
    """Each task's messages."""

    by_task: list[list[bytes]]


class _TaskChannel:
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
def _started(channel: Any, tasks: Sequence[Callable[[Any], Any]]) -> Iterator[list[_TaskChannel]]:
    running = [_TaskChannel(channel, task) for task in tasks]
    try:
        yield running
    finally:
        for each in running:
            each.cancel()


def _bundle(running: Sequence[_TaskChannel], addressee: str | None = None) -> Bundle:
    return Bundle([[body for to, body in each.said if to == addressee] for each in running])


def _deliver(bundle: Bundle, queues: Sequence[deque[bytes]]) -> None:
    require(len(bundle.by_task) == len(queues), "a bundle has the wrong number of tasks")
    for queue, bodies in zip(queues, bundle.by_task, strict=True):
        queue.extend(bodies)


def coordinate_in_lockstep(
    sites: CoordinatorChannel, tasks: Sequence[Callable[[CoordinatorChannel], Any]]
) -> None:
    """Each task serves the sites' task of the same place in `serve_in_lockstep`."""
    with _started(sites, tasks) as running:
        while not all(each.is_done for each in running):
            bundle = sites.conclusion(Bundle)
            require(any(bundle.by_task), "a bundle is empty")
            _deliver(bundle, [each.heard for each in running])
            for each in running:
                each.advance()
            if any(each.said for each in running):
                sites.broadcast(_bundle(running))
                for name in sites.names:
                    sites.tell(name, _bundle(running, name))
            for each in running:
                each.said.clear()


def serve_in_lockstep(
    coordinator: SiteChannel, tasks: Sequence[Callable[[SiteChannel], Result]]
) -> list[Result]:
    """The tasks' results. The first to fail ends them all."""
    with _started(coordinator, tasks) as running:
        while True:
            for each in running:
                each.advance()
            if summing := [each for each in running if each.hidden is not None]:
                parts = [part for each in summing for part in each.hidden]
                totals = iter(coordinator.hidden_total(*parts))
                for each in summing:
                    each.hidden = list(islice(totals, len(each.hidden)))
                continue
            require(any(each.said for each in running), "a request was not answered")
            coordinator.conclude(_bundle(running))
            for each in running:
                for own in each.contributed:
                    coordinator.contribute(*own)
                each.said, each.contributed = [], []
            if all(each.is_done for each in running):
                return [each.result for each in running]
            common = coordinator.receive(Bundle, limit=MAX_MESSAGE_BYTES)
            _deliver(common, [each.heard for each in running])
            alone = coordinator.receive_own(Bundle, MAX_MESSAGE_BYTES)
            _deliver(alone, [each.heard_alone for each in running])
