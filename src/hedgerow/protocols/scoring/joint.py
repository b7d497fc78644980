"""Joint prediction with any vertical model: the job, the parties' sessions, and the result.

The sites score the ids that they all have, and the label holder alone gets the result, as a file.
It scores its other rows with its own model. Any reasons are worked out after the scores.
A site's policy consents to a job through its `demands`, before the session starts.
"""

import io
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.encoding import Feature
from hedgerow.data.ids import Ids, canonical_ids
from hedgerow.data.roles import Named, named_roles
from hedgerow.data.source import IdName
from hedgerow.data.table import Table, fold
from hedgerow.data.write import write_table
from hedgerow.errors import DataError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Demands, Hooks, Job, Vault
from hedgerow.federation.messages import Message, Token, require
from hedgerow.files import PathLike, write_atomically
from hedgerow.models.contributions import MAX_REASONS, Contributions, Explainer, gathered
from hedgerow.models.metrics import measure_locally
from hedgerow.models.model import prediction_columns
from hedgerow.models.scorecard import model_name
from hedgerow.models.validation import validate
from hedgerow.models.vertical.reasons import Declared, Grouping, fewest_columns, grouping
from hedgerow.models.vertical.sealed import Label, Part
from hedgerow.protocols.scoring.session import Circuit, ScoringSession
from hedgerow.protocols.vertical.alignment import SPELLING, Overlap, find_common_rows, match_rows
from hedgerow.protocols.vertical.columns import privately
from hedgerow.protocols.vertical.job import MAX_BUCKETS, IdColumns, own_columns, own_part

log = logging.getLogger(__name__)
TableForm = Literal["csv", "csv.gz", "tsv", "parquet"]
Form = Literal[TableForm, "npy", "metrics"]
Indices = NDArray[np.int64]
# From a site's part, its common rows and, at the label holder, their scores.
Explain = Callable[[Any, Table, Any], Contributions | None]
REASONS_WEIGHT = 2  # a score with reasons counts as so many
_SURELY_SHARED = 100  # rows: if none of so many is common, the ids are written differently


class NodeSizes(Message):
    """From the coordinator to the label holder, for reasons."""

    trees: list[list[Annotated[int, msgspec.Meta(ge=0, lt=1 << 50)]]]


class Groupings(Message):
    """What all parties need for reasons in trees: the label holder's number of features, and the
    partners' groups. Only the label holder hears their names."""

    n_columns: Annotated[int, msgspec.Meta(ge=0, le=MAX_BUCKETS)]
    by_site: dict[str, Grouping]

    @classmethod
    def of(cls, part: Part, declared: Declared) -> Self:
        if part.label:
            return cls(len(part.features), {})
        return cls(0, {part.site: grouping(part, declared)})

    @classmethod
    def joined(cls, each: Sequence[Self]) -> Self:
        by_site = {site: groups for own in each for site, groups in own.by_site.items()}
        return cls(max(own.n_columns for own in each), by_site)

    def unnamed(self) -> "Groupings":
        return Groupings(self.n_columns, {site: g.unnamed() for site, g in self.by_site.items()})

    def confirmed(self, own: "Groupings") -> Self:
        """At a partner, whose splits nobody else may regroup."""
        kept = own.unnamed().by_site.items()
        require(all(self.by_site.get(site) == g for site, g in kept), "the groups were changed")
        return self


class JointScoringJob(Job, kw_only=True):
    """Each kind narrows the types of `outline` and `part`, and adds `demands`."""

    PART: ClassVar[type[Any]]

    model: Token
    id_columns: IdColumns
    result: Token  # names the label holder's file
    form: Form
    outline: Any = None  # at the coordinator only
    sizes: list[list[int]] | msgspec.UnsetType = msgspec.UNSET  # of nodes, likewise, for reasons
    part: Any = None  # filled in by each site
    person_columns: tuple[str, ...] | msgspec.UnsetType = msgspec.UNSET  # likewise, from its study
    groups: dict[str, Sequence[str]] | msgspec.UnsetType = msgspec.UNSET  # likewise, for reasons
    reasons: Annotated[int, msgspec.Meta(ge=1, le=MAX_REASONS)] | msgspec.UnsetType = msgspec.UNSET

    @property
    def named(self) -> Named:
        return named_roles(id=self.id_columns)

    @property
    def model_features(self) -> Sequence[Feature]:
        return self.part.features if self.part else ()

    @property
    def result_name(self) -> str:
        if self.form == "metrics":
            return f"metrics-{self.result}.json"
        return f"predictions-{self.result}.{self.form}"

    def for_sites(self) -> Self:
        return msgspec.structs.replace(self, outline=None, sizes=msgspec.UNSET, part=None)

    def at_site(self, vault: Vault) -> Self:
        return msgspec.structs.replace(self, part=own_part(vault, self.model, self.PART))

    def demands_of(self, columns: Sequence[str], strategy: str) -> Demands:
        """What scoring demands under any protocol."""
        return Demands(
            "predict",
            self.used_columns(columns),
            model=model_name(self.part.outline.settings),
            strategy=strategy,
            shows_columns=self.shows_columns,
            shows_reasons=self.shows_reasons,
        )

    @property
    def shows_reasons(self) -> bool:
        return bool(self.reasons) and not self.part.label

    def used_columns(self, columns: Sequence[str]) -> list[str]:
        """What the job reads at a site that has these columns."""
        label = self.part.label
        labels = [label.target.name] if label and self.form == "metrics" else []
        if isinstance(label, Label) and label.offset:
            labels.append(label.offset.column)
        return [*self.id_columns, *own_columns(self.part, columns, *labels)]

    @property
    def partners_columns(self) -> int | None:
        """How many columns at all the partners a score rests on, if this partner has one of them.

        A site cannot count another's columns in trees, so each that has a split counts for one.
        """
        part = self.part
        if part.label or not (own := part.n_used_columns):
            return None
        if part.n_varying is not msgspec.UNSET:
            own = part.n_varying
        return own + self.n_other_partners

    @property
    def n_other_partners(self) -> int:
        """The other partners that have a split, given that this one has. Reasons show each
        partner's term, so none then hides another's."""
        outline = self.part.outline
        if self.reasons:
            return 0
        return len(set().union(*outline.trees) - {-1, outline.label_holder}) - 1

    @property
    def shows_columns(self) -> bool:
        """Whether scores would all but show the partners' columns."""
        fewest = fewest_columns(self.part.outline)
        return self.partners_columns is not None and self.partners_columns < fewest

    def text_columns(self) -> Sequence[str]:
        return [*map(IdName, self.id_columns), *(self.part.text_columns if self.part else ())]

    def check_sites(self, names: Sequence[str]) -> None:
        sites = (self.part.outline if self.part else self.outline).sites
        if sorted(sites) != sorted(names):
            raise DataError(
                f"The model is shared among {', '.join(sites)}, but the sites here are "
                f"{', '.join(names)}."
            )


@dataclass(frozen=True)
class Predictions:
    """A table, with a row for each of the label holder's."""

    columns: dict[str, NDArray[Any]]

    def save(self, path: PathLike) -> None:
        write_table(path, self.columns)


@dataclass(frozen=True)
class Values:
    """Predictions for each of the label holder's rows, in order. They are NaN where some site lacks
    the id and the label holder has no model of its own."""

    values: NDArray[np.float64]
    own_rows: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    explained: Contributions | None = None

    def columns(self, part: Any, n_reasons: int = 0) -> dict[str, NDArray[Any]]:
        """As `hedgerow predict` writes them, after the ids. `part` is the label holder's."""
        is_blank = np.isnan(self.values).all(axis=tuple(range(1, self.values.ndim)))
        source = np.array(["joint", None], object)[is_blank.astype(int)]
        source[self.own_rows] = "own"
        reasons = self.explained.reasons(n_reasons) if self.explained and n_reasons else {}
        predicted = prediction_columns(part.label.target, part.outline.settings, self.values)
        return predicted | {"source": source} | reasons

    def save(self, path: PathLike) -> None:
        content, more = io.BytesIO(), vars(self.explained).values() if self.explained else ()
        np.savez(content, self.values, self.own_rows, *more)
        write_atomically(path, content.getvalue(), edits=True)  # a retry has the same name

    @classmethod
    def load(cls, path: PathLike) -> "Values":
        with np.load(path) as arrays:
            values, own_rows, *more = arrays.values()
        explained = Contributions(tuple(more[0].tolist()), more[1], more[2]) if more else None
        return cls(values, own_rows, explained)


@dataclass(frozen=True)
class Evaluation:
    """Metrics on the common rows."""

    metrics: dict[str, float]

    def save(self, path: PathLike) -> None:
        write_atomically(path, msgspec.json.encode(self.metrics) + b"\n", edits=True)

    @classmethod
    def load(cls, path: PathLike) -> "Evaluation":
        return cls(msgspec.json.decode(Path(path).read_bytes()))


class CoordinatorSession(ScoringSession[Overlap]):
    """It matches the sites' ids, and learns only how many there are."""

    def __init__(
        self,
        job: JointScoringJob,
        sites: CoordinatorChannel,
        hooks: Hooks,
        circuit: Callable[[], Circuit],
        explain: Callable[[int], object],
    ) -> None:
        """`explain` takes the number of rows."""
        self._job, self._sites, self._hooks, self._circuit = job, sites, hooks, circuit
        self._explain = explain

    def authorise(self) -> None:
        self._job.check_sites(self._sites.names)

    def agree_on_rows(self) -> int:
        self._overlap = match_rows(self._sites)
        return self._overlap.rows

    def circuit(self) -> Circuit:
        return self._circuit()

    def progress(self, done: int, total: int) -> None:
        self._hooks.progress(done, total)

    def deliver(self, scores: NDArray[Any] | None) -> Overlap:
        if self._job.reasons and self._overlap.common:
            self._explain(self._overlap.rows)
        return self._overlap


class SiteSession(ScoringSession[None]):
    """`circuit` takes the site's part and its common rows. `find_rows` gives the site's rows of
    the common ids, in an order that all sites share; by default the coordinator matches them."""

    def __init__(
        self,
        job: JointScoringJob,
        table: Table,
        coordinator: SiteChannel,
        vault: Vault,
        circuit: Callable[[Any, Table], Circuit],
        explain: Explain,
        find_rows: Callable[[Ids], Indices] | None = None,
    ) -> None:
        self._job, self._table, self._coordinator, self._vault = job, table, coordinator, vault
        self._circuit, self._explain = circuit, explain
        self._find_rows = find_rows or partial(find_common_rows, coordinator)

    def authorise(self) -> None:
        self._job.check_sites(self._coordinator.names)
        require(self._job.part.site == self._coordinator.name, "this site has another site's part")

    def agree_on_rows(self) -> int:
        ids = canonical_ids(self._table, self._job.id_columns, bool(self._job.part.label))
        if not ids.may_repeat and (is_repeat := ids.is_repeat).any():
            # A partner cannot tell which row is meant, so it lacks that id, and no other.
            kept = np.flatnonzero(~np.isin(ids.firsts, ids.firsts[is_repeat]))
            log.warning("Rows whose id repeats count as absent: %d.", len(ids) - len(kept))
            self._coordinator.notes.append(
                f"Site {self._job.part.site!r} has some ids more than once. They count as absent."
            )
            self._table = self._table.take(kept)
            ids = canonical_ids(self._table, self._job.id_columns)
        self._rows = self._find_rows(ids)
        self._common = self._table.take(self._rows)
        label = self._job.part.label  # a bad offset must stop the job before any score
        self._offsets = label.offsets(self._common) if isinstance(label, Label) else 0.0
        if label and self._job.form != "metrics":  # as must a row that the own model refuses
            self._score_the_rest()
        return len(self._rows)

    def charge(self, n_rows: int) -> None:
        job, part = self._job, self._job.part
        if not part.label:
            model = None if job.partners_columns is None else part.lineage or job.model
            weight = REASONS_WEIGHT if job.reasons else 1
            self._vault.releases.count_scores(self._people(), model, weight)
        elif job.form == "metrics" and n_rows:  # bad labels must stop the job before any score
            part.label.target.labels(self._common)
        self._vault.charge_scoring(job.model, n_rows)

    def circuit(self) -> Circuit:
        return self._circuit(self._job.part, self._common)

    def deliver(self, scores: NDArray[Any] | None) -> None:
        job, label = self._job, self._job.part.label
        if job.form == "metrics" and not len(self._rows):
            raise DataError(f"The sites have 0 ids in common. {SPELLING}")
        if label:
            scores = np.empty((label.loss.n_outputs, 0)) if scores is None else scores
            scores = scores + self._offsets
        is_explained = job.reasons and len(self._rows)
        explained = self._explain(job.part, self._common, scores) if is_explained else None
        if label and scores is not None:
            self._vault.put(job.result_name, self._result(scores, explained))

    def _score_the_rest(self) -> None:
        """With the label holder's own model, which older parts lack."""
        own, is_rest = self._job.part.own, np.ones(self._table.n_rows, bool)
        is_rest[self._rows] = False
        self._own_rows = np.flatnonzero(is_rest & bool(own))
        if len(self._own_rows) >= _SURELY_SHARED and not len(self._rows):
            raise DataError(f"The sites have 0 ids in common. {SPELLING}")
        if len(self._own_rows):
            self._rest = self._table.take(self._own_rows)
            with privately():
                self._own_values = own.predict(self._rest)

    def _people(self) -> Iterator[str]:
        """Each as often as the label holder repeats an id of theirs, however many ids they have.
        Lazy, since a site without quotas needs none."""
        job, table = self._job, self._common
        people = canonical_ids(table, job.person_columns or job.id_columns)
        unnamed = iter(canonical_ids(table.take(people.blank()), job.id_columns).text())
        names, times = [fold(n or next(unnamed)) for n in people.text()], np.bincount(self._rows)
        most = {names[at]: times[self._rows[at]] for at in np.argsort(times[self._rows]).tolist()}
        yield from (name for name, n_times in most.items() for _ in range(n_times))

    def _result(
        self, scores: NDArray[np.float64], explained: Contributions | None
    ) -> Predictions | Values | Evaluation:
        """What the job asks for, from (outputs, common rows) scores."""
        job, table, loss = self._job, self._table, self._job.part.label.loss
        if job.form == "metrics":
            labels = job.part.label.target.labels(self._common)
            metrics = measure_locally(loss, labels, scores)
            # The plain metrics come first, and keep all their digits.
            metrics |= validate(loss, labels, scores).metrics() | metrics
            return Evaluation(metrics | {"unmatched_rows": table.n_rows - len(self._rows)})
        predicted = loss.predict(scores)
        values = np.full((table.n_rows, *predicted.shape[1:]), np.nan)
        values[self._rows] = predicted
        pieces = [(self._rows, explained)] if explained else []
        if len(self._own_rows):
            values[self._own_rows] = self._own_values
            pieces += [(self._own_rows, Explainer(job.part.own)(self._rest))] if job.reasons else []
        explained = gathered(table.n_rows, len(scores), pieces) if job.reasons else None
        result = Values(values, self._own_rows, explained)
        if job.form == "npy":
            return result
        texts = {name: table[name].as_text() for name in job.id_columns}
        ids = {name: np.array([*t.levels, None], object)[t.values] for name, t in texts.items()}
        return Predictions(ids | result.columns(job.part, job.reasons or 0))
