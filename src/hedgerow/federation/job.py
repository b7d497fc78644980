"""What a protocol and the runtime need to know of each other."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol, Self, TypeVar, get_args

import msgspec

from hedgerow.data.encoding import Feature
from hedgerow.data.parsing import Marks
from hedgerow.data.roles import Named
from hedgerow.data.schema import Read
from hedgerow.data.table import Table
from hedgerow.federation.messages import Message
from hedgerow.privacy.ledger import Ledger
from hedgerow.privacy.releases import Releases

State = TypeVar("State")
VerticalStrategy = Literal["sealed", "two-party", "secureboost", "buckets"]
Action = Literal["train", "evaluate", "predict", "serve", "stats"]


@dataclass(frozen=True)
class Demands:
    """What a job would take from a site, in the terms that site policy uses."""

    action: Action
    columns: Sequence[str]
    model: str | None = None
    strategy: str = "joint"
    smallest_leaf: int | None = None
    singles_out_a_site: bool = False
    shows_leaves: bool = False
    local_epsilons: tuple[float, float] | None = None  # of noisy buckets: for a column, and a row
    shows_columns: bool = False
    shows_bins: bool = False
    shows_ids: bool = False  # which are common, as training does, though it has no model
    shows_reasons: bool = False  # a partner's contributions to scores
    shows_sizes: bool = False  # of more nodes than a partner's training rows can bear
    is_sealed: bool = False  # horizontal trees whose splits are chosen on secret shares
    is_private: bool = False  # all that leaves the site is charged to its ledger
    person: str | None = None  # the unit of privacy

    @property
    def hides_columns(self) -> bool:
        """Whether the site's column names are unknown to the other parties, and must stay so."""
        return self.strategy in get_args(VerticalStrategy)

    @property
    def shows_split_sums(self) -> bool:
        """Whether the coordinator sees exact joint trees' candidates, as sealed training avoids."""
        is_trees = self.model in ("boosting", "forest", "extra-trees", "tree")
        is_joint = (self.action, self.strategy) == ("train", "joint")
        return is_trees and is_joint and not (self.is_sealed or self.is_private)


class Job(Message, kw_only=True):
    """A description of work. It is data: each site checks it and runs its own code."""

    subset: str | msgspec.UnsetType = msgspec.UNSET  # a name in the sites' study
    hides_category_totals: ClassVar[bool] = False  # from the coordinator

    @property
    def named(self) -> Named:
        """The columns that the job gives a role."""
        return []

    @property
    def named_features(self) -> Sequence[str]:
        """The features that the job's options name."""
        return ()

    @property
    def model_features(self) -> Sequence[Feature]:
        """Those of the model that the job goes on from, evaluates or scores with. Unlike its
        `demands`, they are known before the table is read, and say how to read it."""
        return ()

    def demands(self, columns: Sequence[str]) -> Demands:
        """Of a site that has these columns."""
        raise NotImplementedError

    def text_columns(self) -> Sequence[str]:
        """Columns that must be read exactly as they are written."""
        return ()

    def marks(self) -> Marks | None:
        """If the table must be read cell by cell: the columns of numbers, as for `read_table`."""
        return None

    def read_table(self, read: Read) -> Table:
        """The site's table, as the job is to see it."""
        return read(self.text_columns(), self.marks())

    def at_site(self, vault: "Vault") -> Self:
        """The job, completed from what the site has kept."""
        return self

    def for_sites(self) -> Self:
        """The job without anything that only the coordinator may see."""
        return self


class Vault(Protocol):
    """What a site keeps from job to job, by file name. Contents have `save` and `load`."""

    ledger: Ledger
    releases: Releases

    def get(self, name: str, kind: type[State]) -> State | None: ...

    def put(self, name: str, content: Any) -> None: ...

    def discard(self, name: str) -> None: ...

    def deferring(self) -> AbstractContextManager[list[str]]:
        """In this block, `discard` only adds to the list."""

    def charge_scoring(self, model: str, n_rows: int) -> None:
        """Count rows against the policy's cap for this model, or refuse them."""


class Hooks:
    """How the coordinator's side of a protocol reports progress. These defaults do nothing."""

    @property
    def roster_shrank(self) -> bool:
        """Whether the restored state was reached with a site that has since left."""
        return False

    @property
    def is_from_version_1(self) -> bool:
        """Whether the state to restore was reached before sites drew rows in secret."""
        return False

    def start_again(self, reason: str) -> None:
        """Give up the state to restore, and tell the user why."""

    def restore(self, kind: type[State]) -> State | None:
        """What an interrupted run last passed to `save`. If it comes from a file and has a method
        `check`, that may raise ValueError."""
        return None

    def save(self, state: Any) -> None:
        """Offer a state to resume from. It must be whole at any later interruption, too."""

    def progress(self, done: int, total: int) -> None:
        pass
