"""What the horizontal protocols for regressions, k-means, SVMs and perceptrons share.

Such a job has three stages:

1. Set-up (`setup.design`): the sites reach an `Agreement` on the target and the design.
2. The fit. For all but regressions, every site runs the same solver on hidden totals, which the
   coordinator carries and cannot read. Enough gradients or steps are enough equations to solve for
   a column, however few the parameters are. So where the floor binds, the coordinator sees only the
   progress and then the model. Elsewhere it is also given states to resume from.
3. The ending: the coordinator sends the model out, and the sites check and evaluate it.

Sites must take the same decisions on any hardware, so the state that they carry from round to round
is computed without BLAS.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Annotated, Any, NamedTuple, Self, TypeVar

import msgspec
import numpy as np
from msgspec import UNSET, Meta, UnsetType
from msgspec.structs import replace
from numpy.typing import NDArray

from hedgerow.data.encoding import Feature
from hedgerow.data.roles import NO_LABEL, without
from hedgerow.data.table import Table, fold
from hedgerow.errors import DataError, PolicyError, ProtocolError, SettingError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Demands, Hooks, Vault
from hedgerow.federation.messages import Message, decode, encode, require
from hedgerow.federation.query import Layout, Query, hidden_sum
from hedgerow.federation.secure_sum import Integers, Reals, Residues
from hedgerow.federation.wire import MAX_MESSAGE_BYTES
from hedgerow.models.design import Design, Floats, Matrix
from hedgerow.models.formula.terms import SITE, Formula
from hedgerow.models.losses import Loss, loss_for
from hedgerow.models.model import Record
from hedgerow.models.parametric import TASKS, Layer
from hedgerow.models.pipeline import AnyClassicalSettings, AnyPredictor, ClassicalModel
from hedgerow.models.settings import ClassicalSettings
from hedgerow.models.target import Target, class_weights
from hedgerow.protocols.horizontal.evaluation import coordinate_metrics, serve_metrics
from hedgerow.protocols.horizontal.job import Census, RowsJob, SiteRows
from hedgerow.protocols.horizontal.setup.target import is_target_of

State = TypeVar("State", bound=msgspec.Struct)
Result = TypeVar("Result", bound=Message)
Count = Annotated[int, Meta(ge=0, le=1 << 40)]


class ClassicalJob(RowsJob, kw_only=True):
    """A job that trains a `ClassicalModel`. Each family narrows `settings`."""

    settings: ClassicalSettings
    formula: Formula | UnsetType = UNSET  # of a regression

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (formula := self.formula):
            return
        roles = self.roles
        if self.settings.model != "linear" or (
            formula.label_function and self.task != "regression"
        ):
            raise SettingError("A formula is for regressions, and log(y) for least squares.")
        if clashes := without(formula.columns, roles.features(formula.columns)):
            raise SettingError(
                f"The formula cannot have {clashes[0]!r} as a term, since it is dropped or has "
                "another role, such as label, weight or offset."
            )
        if formula.offset and without(formula.offset.columns, [roles.offset or ""]):
            raise SettingError("The formula's offset is not the job's.")

    @property
    def named_features(self) -> Sequence[str]:
        return [*super().named_features, *(self.formula.columns if self.formula else ())]

    def demands(self, columns: Sequence[str]) -> Demands:
        demands = super().demands(columns)
        if not self.formula:
            return demands
        absent = without(self.formula.columns, columns)  # which the site then says that it lacks
        return dataclasses.replace(
            demands,
            columns=[*demands.columns, *without(absent, [SITE])],
            singles_out_a_site=demands.singles_out_a_site or SITE in map(fold, absent),
        )

    @property
    def has_target(self) -> bool:
        return self.roles.label != NO_LABEL

    def check(self, table: Table, target: Target | None, features: Sequence[Feature]) -> None:
        """Refuse a target or features from the coordinator that are not the job's columns."""
        names = self.roles.features(table.names)
        if self.formula:
            names = without(names, without(names, self.formula.over(names).columns))
        expected = sorted(map(fold, names))
        require(
            sorted(fold(feature.name) for feature in features) == expected
            and (is_target_of(target, self.roles) if target else not self.has_target),
            "the model does not match the job",
        )


class SupervisedJob(ClassicalJob, kw_only=True):
    """Classification or regression, by an SVM or a perceptron."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.has_target:
            raise SettingError(f"The model {self.settings.model!r} needs a label.")
        if self.task not in (None, "classification", *TASKS):
            raise SettingError(
                f"The model {self.settings.model!r} does classification and regression. "
                f"For the task {self.task!r}, use the model 'linear' or 'boosting'."
            )


class Agreement(Message):
    """The result of the set-up. Totals and means are weighted, over the training rows."""

    census: Census
    target: Target | None
    design: Design
    notes: tuple[str, ...]  # on columns that were left out, clipped or merged
    flags: tuple[str, ...]  # numeric features that have only two values
    weight: float
    class_totals: tuple[float, ...]
    label_mean: float  # for survival, of the times
    label_deviation: float
    mean_offset: float  # roughly; for counts, the logarithm of the mean exposure
    has_thin_pair: bool | UnsetType = UNSET  # unused, but older checkpoints have it

    @property
    def label_units(self) -> tuple[float, float]:
        """A centre and a scale. A regression's label is standardised, so that sums stay small."""
        if self.target and self.target.task == "regression":
            return self.label_mean * self.design.has_intercept, self.label_deviation or 1.0
        return 0.0, 1.0

    @property
    def loss(self) -> Loss:
        """Of a `SupervisedJob`."""
        assert self.target
        require(self.target.task in TASKS, "the task is not the job's")
        return loss_for(self.target)

    def with_class_weights(self, wanted: Mapping[str, float] | str | None) -> tuple[Self, Floats]:
        """The totals once classes are weighted, and each class's factor, if any."""
        assert self.target
        require(
            len(self.class_totals) == len(self.target.classes), "the totals are not the label's"
        )
        if not len(factors := np.array(class_weights(self.target, wanted, self.class_totals))):
            return self, factors
        totals = factors * self.class_totals
        if not totals.sum() > 0:
            raise DataError("Every class has the weight 0.")
        weighted = replace(self, weight=float(totals.sum()), class_totals=tuple(totals.tolist()))
        return weighted, factors

    def require_columns(self) -> None:
        if not self.design.width:
            raise DataError(
                f"No column varies among the rows (n_samples={self.census.rows}), "
                "so there is nothing to learn from."
            )

    def output_layer(self, weights: NDArray[Any], biases: NDArray[Any]) -> Layer:
        """A layer that was fitted to the standardised label, in the label's own units."""
        centre, scale = self.label_units
        return Layer.of(weights * scale, biases * scale + centre)

    def model(
        self, settings: AnyClassicalSettings, predictor: AnyPredictor, notes: Sequence[str] = ()
    ) -> ClassicalModel:
        """With a predictor that the sites have sent, if its shapes suit the agreement."""
        require(predictor.suits(self.target, self.design), "the model does not match the job")
        return ClassicalModel(
            target=self.target,
            design=self.design,
            settings=settings,
            head=predictor,
            notes=(*notes,),
        )


class Examples(NamedTuple):
    """Some of a site's rows as X, y and sample weights, with y in `Agreement.label_units`."""

    matrix: Matrix
    labels: Floats
    weights: Floats

    @classmethod
    def of(cls, rows: SiteRows, chosen: NDArray[np.bool_] | slice, agreement: Agreement) -> Self:
        assert agreement.target
        table = rows.table if isinstance(chosen, slice) else rows.table.take(chosen)
        centre, scale = agreement.label_units
        labels = (agreement.target.labels(table) - centre) / scale
        return cls(agreement.design.encode(table), labels, rows.weights[chosen])


class QuantisedSum(Query[Any, Floats]):
    """The total of bounded floats, as multiples of `unit`. It is a third the size of a `Sum`."""

    own: Any
    unit: float

    def layout(self) -> Layout:
        return Integers(self.own.shape)

    def local(self, rows: Any) -> Any:
        return np.rint(self.own / self.unit)

    def decode(self, totals: Any) -> Floats:
        return totals * self.unit


class ExactSums(Query[Any, list[Fraction]]):
    """The totals of a few numbers of any magnitude, without rounding."""

    own: Any

    def layout(self) -> Layout:
        return Reals(len(self.own))

    def local(self, rows: Any) -> list[Fraction]:
        return list(map(Fraction, self.own))


class JointSeed(Query[Any, int]):
    """The sum of all sites' secret words, modulo 2**64: a seed that the coordinator cannot know."""

    words: Any

    def layout(self) -> Layout:
        return Residues(())

    def local(self, rows: Any) -> Any:
        return self.words.view(np.int64).sum()

    def decode(self, totals: Any) -> int:
        return int(totals)


# The fit


class Round(Message):
    done: Count
    total: Count
    is_last: bool = False


class Resumable(Message):
    state: bytes


def follow_fit(
    sites: CoordinatorChannel, hooks: Hooks, state: State, kind: type[Result], most_rounds: int
) -> Result:
    """The coordinator's side of a fit from `state`. The three functions below are the sites'."""
    hooks.save(state)
    if not sites.floor.binds:
        sites.broadcast(Resumable(encode(state)))
    for _ in range(most_rounds):
        reached = sites.conclusion(Round)
        if not reached.is_last and not sites.floor.binds:
            saved = sites.hear(sites.names[0], Resumable, MAX_MESSAGE_BYTES)
            hooks.save(decode(saved.state, type(state)))
        hooks.progress(reached.done, reached.total)
        if reached.is_last:
            return sites.conclusion(kind)
    raise ProtocolError("The sites have taken more rounds than the job has.")


def initial_state(coordinator: SiteChannel, fresh: State) -> State:
    """Where the floor binds, a resumed fit takes all its rounds again."""
    if coordinator.floor.binds:
        return fresh
    return decode(coordinator.receive(Resumable, limit=MAX_MESSAGE_BYTES).state, type(fresh))


def report_round(coordinator: SiteChannel, done: int, total: int, state: msgspec.Struct) -> None:
    coordinator.conclude(Round(done, total))
    if not coordinator.floor.binds and coordinator.name == coordinator.names[0]:
        coordinator.conclude(Resumable(encode(state)))


def report_result(
    job: ClassicalJob, rows: SiteRows, coordinator: SiteChannel, done: int, result: Message
) -> ClassicalModel:
    """End the fit, and `accept` the model that the coordinator makes of its result."""
    coordinator.conclude(Round(done, done, is_last=True))
    coordinator.conclude(result)
    return accept(job, rows, coordinator, coordinator.receive(Finish, limit=MAX_MESSAGE_BYTES))


def require_every_site(hooks: Hooks, model: str) -> None:
    """For a job that resumes by repeating its queries, which would allow a differencing attack."""
    if hooks.roster_shrank:
        raise DataError(
            f"{model} cannot go on without a site: the sums with and without it would give "
            "that site's own away. Resume when it is back."
        )


class ParameterRequest(NamedTuple):
    """The random features or hidden units that a model wants."""

    model: str
    identity: tuple[object, ...]  # the settings that determine them
    wanted: int
    noun: str
    setting: str  # as the user writes it
    is_default: bool  # if so it may be reduced, and otherwise the job is refused
    step: int = 1  # they come in groups of this size

    def claim(self, coordinator: SiteChannel, vault: Vault, rows: SiteRows, design: Design) -> int:
        """Rule 5: how many every site allows, which are then charged to each site's quota.

        A model with the same identity and columns has the same ones, and pays only for any more.
        """
        if not coordinator.floor.binds:
            return self.wanted
        columns = sorted((fold(f.name), f.kind == "text") for f in design.features)
        identity, n_rows = (*self.identity, columns), rows.n_effective
        left = vault.releases.parameters_left(self.model, identity, n_rows)
        objections = hidden_sum(coordinator, np.arange(self.wanted) >= left, 32)
        require(objections.min() >= 0, "the sites' sums do not add up")
        allowed = int(np.count_nonzero(objections == 0)) // self.step * self.step
        if allowed < self.wanted:
            coordinator.notes.append(self._reduced_to(allowed))
        vault.releases.count_parameters(self.model, identity, allowed, n_rows)
        return allowed

    def _reduced_to(self, allowed: int) -> str:
        """A note for the user, or a `PolicyError` if the request cannot be reduced."""
        reason = (
            f"The sites allow {allowed:,} {self.noun}, not {self.wanted:,}, for these rows and "
            "after their earlier jobs: more would give the labels away."
        )
        remedy = "A lower min_rows_per_parameter in their policies"
        if not allowed:
            raise PolicyError(f"{reason} {remedy}, or an earlier job's settings, would permit it.")
        if not self.is_default:
            raise PolicyError(f"{reason} {remedy}, or a smaller {self.setting}, would permit it.")
        return (
            f"{reason} This job takes them all, and later ones with other settings get none. "
            f"{remedy} would permit more."
        )


# The ending


class Finish(Message):
    model: ClassicalModel
    measures: bool

    @classmethod
    def of(cls, model: ClassicalModel, agreement: Agreement) -> Self:
        notes = tuple(dict.fromkeys((*agreement.notes, *model.notes)))
        return cls(replace(model.for_sites(), notes=notes), agreement.census.validation_rows > 0)


def finish(
    sites: CoordinatorChannel,
    model: ClassicalModel,
    agreement: Agreement,
    losses: Sequence[float] = (),
    sends: bool = True,
) -> ClassicalModel:
    """Send the model out, unless the sites make it themselves, and return it with its record.
    `losses` are on validation rows."""
    census, last = agreement.census, Finish.of(model, agreement)
    model = replace(model, notes=last.model.notes)
    if sends:
        sites.broadcast(last)
    metrics = coordinate_metrics(sites, model.loss) if census.validation_rows else {}
    return replace(model, record=Record(census.rows, census.validation_rows, list(losses), metrics))


def accept(
    job: ClassicalJob, rows: SiteRows, coordinator: SiteChannel, message: Finish
) -> ClassicalModel:
    """A site's side of `finish`."""
    model = message.model
    job.check(rows.table, model.target, model.features)
    require(
        model.settings == job.settings and set(model.head.other_columns) <= {job.roles.offset},
        "the model does not match the job",
    )
    if message.measures:
        held = model.scorable(rows.table.take(rows.validates), coordinator.notes)
        serve_metrics(coordinator, model, held)
    return model
