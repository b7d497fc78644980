"""A party's view of a run: all that its channel gave it, for audits and privacy tests."""

import copy
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

Content = TypeVar("Content")
# A "total" is the list of a secure sum's decoded parts. A "key" is one that all sites share.
# "own" is a name, and something that the party has worked out for itself.
Step = Literal["sent", "received", "total", "key", "own"]


class Event(NamedTuple):
    step: Step
    content: Any
    peer: str | None = None  # the site at the other end, unless it is all of them or none


Observer = Callable[[Event], None]


class View(list[Event]):
    """An observer that keeps a copy of every event, in order."""

    def __call__(self, event: Event) -> None:
        self.append(event._replace(content=_copied(event.content)))

    def messages(self, kind: type[Content]) -> list[Content]:
        """Those of one kind, sent or received."""
        return [event.content for event in self if isinstance(event.content, kind)]

    def totals(self) -> list[list[Any]]:
        return [event.content for event in self if event.step == "total"]


def _copied(content: Any) -> Any:
    """Protocols reuse their arrays. Sealed boxes cannot be copied, and are never written to."""
    try:
        return copy.deepcopy(content)
    except TypeError:
        return content
