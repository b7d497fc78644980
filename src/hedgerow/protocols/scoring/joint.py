"""Joint prediction with any vertical model: the job, the parties' sessions, and the result.

The sites score the ids that they all have, and the label holder alone gets the result, as a file.
A site's policy consents to a job through its `demands`, before the session starts.
"""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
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
from hedgerow.federation.messages import Token, require
from hedgerow.files import PathLike, write_atomically
from hedgerow.models.contributions import MAX_REASONS
from hedgerow.models.losses import AnyLoss
from hedgerow.models.metrics import measure_locally
from hedgerow.models.target import Target
from hedgerow.models.vertical.sealed import Label
from hedgerow.protocols.scoring.session import Circuit, ScoringSession
from hedgerow.protocols.vertical.alignment import SPELLING, Overlap, find_common_rows, match_rows
from hedgerow.protocols.vertical.columns import FEW_COLUMNS
from hedgerow.protocols.vertical.job import IdColumns, own_columns, own_part

TableForm = Literal["csv", "csv.gz", "tsv", "parquet"]
Form = Literal[TableForm, "npy", "metrics"]
Indices = NDArray[np.int64]


class JointScoringJob(Job, kw_only=True):
    """Each kind narrows the types of `outline` and `part`, and adds `demands`."""

    PART: ClassVar[type[Any]]

    model: Token
    id_columns: IdColumns
    result: Token  # names the label holder's file
    form: Form
    outline: Any = None  # at the coordinator only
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
        return msgspec.structs.replace(self, outline=None, part=None)

    def at_site(self, vault: Vault) -> Self:
        return msgspec.structs.replace(self, part=own_part(vault, self.model, self.PART))

    def demands_of(self, columns: Sequence[str], strategy: str) -> Demands:
        """What scoring demands under any protocol."""
        return Demands(
            "predict",
            self.used_columns(columns),
            model=self.part.outline.settings.model,
            strategy=strategy,
            shows_columns=self.shows_columns,
        )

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
        """The other partners that have a split, given that this one has."""
        outline = self.part.outline
        return len(set().union(*outline.trees) - {-1, outline.label_holder}) - 1

    @property
    def shows_columns(self) -> bool:
        """Whether scores would all but show the partners' columns. Each of a row's scores is an
        equation in them, so there must be twice as many columns as scores."""
        fewest = max(FEW_COLUMNS, 2 * getattr(self.part.outline, "n_outputs", 1))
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
    """For each of the label holder's rows, in order. NaN where some site lacks the id."""

    ids: dict[str, NDArray[Any]]
    target: Target
    values: NDArray[np.float64]

    def save(self, path: PathLike) -> None:
        write_table(path, self.ids | self.target.prediction_columns(self.values))


@dataclass(frozen=True)
class Values:
    """Predictions without ids, for an estimator to return."""

    values: NDArray[np.float64]

    def save(self, path: PathLike) -> None:
        content = io.BytesIO()
        np.save(content, self.values)
        write_atomically(path, content.getvalue(), edits=True)  # a retry has the same name

    @classmethod
    def load(cls, path: PathLike) -> "Values":
        return cls(np.load(path))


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
    ) -> None:
        self._job, self._sites, self._hooks, self._circuit = job, sites, hooks, circuit

    def authorise(self) -> None:
        self._job.check_sites(self._sites.names)

    def agree_on_rows(self) -> int:
        self._overlap = match_rows(self._sites)
        return self._overlap.common

    def circuit(self) -> Circuit:
        return self._circuit()

    def progress(self, done: int, total: int) -> None:
        self._hooks.progress(done, total)

    def deliver(self, scores: NDArray[Any] | None) -> Overlap:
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
        find_rows: Callable[[Ids], Indices] | None = None,
    ) -> None:
        self._job, self._table, self._coordinator, self._vault = job, table, coordinator, vault
        self._circuit = circuit
        self._find_rows = find_rows or partial(find_common_rows, coordinator)

    def authorise(self) -> None:
        self._job.check_sites(self._coordinator.names)
        require(self._job.part.site == self._coordinator.name, "this site has another site's part")

    def agree_on_rows(self) -> int:
        self._rows = self._find_rows(canonical_ids(self._table, self._job.id_columns))
        self._common = self._table.take(self._rows)
        label = self._job.part.label  # a bad offset must stop the job before any score
        self._offsets = label.offsets(self._common) if isinstance(label, Label) else 0.0
        return len(self._rows)

    def charge(self, n_rows: int) -> None:
        job, part = self._job, self._job.part
        if not part.label:
            model = None if job.partners_columns is None else part.lineage or job.model
            self._vault.releases.count_scores(self._people(), model)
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
            self._vault.put(job.result_name, self._result(label.target, label.loss, scores))

    def _people(self) -> Iterator[str]:
        """Each once, however many rows they have. Lazy, since a site without quotas needs none."""
        job, table = self._job, self._common
        people = canonical_ids(table, job.person_columns or job.id_columns)
        unnamed = canonical_ids(table.take(np.flatnonzero(people.blank())), job.id_columns)
        yield from set(map(fold, set(people.text()) - {""} | set(unnamed.text())))

    def _result(
        self, target: Target, loss: AnyLoss, scores: NDArray[np.float64]
    ) -> Predictions | Values | Evaluation:
        """What the job asks for, from (outputs, common rows) scores."""
        job, table = self._job, self._table
        if job.form == "metrics":
            metrics = measure_locally(loss, target.labels(self._common), scores)
            return Evaluation(metrics | {"unmatched_rows": table.n_rows - len(self._rows)})
        predicted = loss.predict(scores)
        values = np.full((table.n_rows, *predicted.shape[1:]), np.nan)
        values[self._rows] = predicted
        if job.form == "npy":
            return Values(values)
        texts = {name: table[name].as_text() for name in job.id_columns}
        ids = {name: np.array([*t.levels, None], object)[t.values] for name, t in texts.items()}
        return Predictions(ids, target, values)
