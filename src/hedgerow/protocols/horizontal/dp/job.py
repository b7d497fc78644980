"""What every private job has, how options become one, and the rows that a site brings to it.

Sensitivity is bounded only if one row cannot change how another is read, or cause an error. So all
that an ordinary job infers from the data, such as types and classes, comes from a public schema.
"""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.checks import MIN_ROWS
from hedgerow.data.encoding import truths
from hedgerow.data.parsing import Marks
from hedgerow.data.roles import Named, Roles, named_roles, without
from hedgerow.data.schema import Read, Schema
from hedgerow.data.source import IdName
from hedgerow.data.table import Column, Table, fold, format_value
from hedgerow.data.values import places_of, truth
from hedgerow.errors import SettingError
from hedgerow.federation.job import Action, Demands, Job
from hedgerow.models.settings import checked
from hedgerow.models.target import Class, Target, WantedTask, in_declared_order
from hedgerow.privacy.accountant import DEFAULT_DELTA, Limits
from hedgerow.privacy.limits import Delta, Epsilon, RowsPerPerson, SiteCount

log = logging.getLogger(__name__)
Settings = TypeVar("Settings", bound=msgspec.Struct)
Aliases = Mapping[str, str]  # what errors should call each option
VALIDATION_SHARE = 0.1  # of the budget
_NOTABLE_MISFITS = 0.05  # of the rows
_MISFIT = "%s of the values of %r do not fit the schema, and count as missing. %s"
_REMEDIES = {
    "number": "They are not numbers.",
    "text": "Check its categories.",
    "date": "Dates such as 01/02/2024 need day_first there.",
}


class Privacy(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A job's privacy parameters, and the public domain of each column."""

    epsilon: Epsilon
    schema: Schema
    delta: Delta | None = None  # None: from a noisy count of the rows
    person: str | None = None
    max_rows_per_person: RowsPerPerson = 1
    site_epsilons: dict[str, Epsilon] = {}  # for sites that are to have less
    honest_sites: SiteCount | None = None  # whose noise must suffice; None: all but one

    @property
    def max_delta(self) -> float:
        """The delta that holds however many rows are counted."""
        return self.delta or DEFAULT_DELTA

    def epsilon_at(self, site: str) -> float:
        return min(self.epsilon, self.site_epsilons.get(site, self.epsilon))


class PrivateJob(Job, kw_only=True):
    """Every column that is not named here is a feature, and must be in the schema."""

    action: ClassVar[Action] = "train"
    # Whether a stricter site may weigh its rows down. If not, it adds more noise.
    may_weigh_sites: ClassVar[bool] = False

    privacy: Privacy
    label: str | None = None
    task: WantedTask = None
    validation: Annotated[float, msgspec.Meta(gt=0, lt=1)] | str | None = None
    drop: tuple[str, ...] = ()
    positive: str | msgspec.UnsetType = msgspec.UNSET
    keeps_order: bool | msgspec.UnsetType = msgspec.UNSET  # of the classes, as a study lists them

    def __post_init__(self) -> None:
        if len(set(map(fold, self.special))) < len(self.special):
            raise SettingError("One column cannot have two roles, such as label and person.")

    @property
    def model_name(self) -> str | None:
        """As site policy knows it."""
        return None

    @property
    def named(self) -> Named:
        return named_roles(label=self.label, person=self.privacy.person, validation=self.validation)

    @property
    def special(self) -> list[str]:
        return [name for _, name in self.named]

    @property
    def training_share(self) -> float:
        """Of the budget: what validation leaves."""
        return 1 - VALIDATION_SHARE * (self.validation is not None)

    def features(self, columns: Sequence[str]) -> list[str]:
        return without(columns, [*self.special, *self.drop])

    def target(self) -> Target:
        """From the schema alone: a label with categories has classes."""
        name = self.label or ""
        domain, task = self.privacy.schema[name], self.task
        if task == "survival" or domain.dates:
            raise SettingError("Survival times and dates cannot be predicted under an epsilon.")
        if domain.range:
            if task not in (None, "regression", "poisson"):
                raise SettingError(f"To classify, list the categories of {name!r} in the schema.")
            if domain.range[0] == domain.range[1] or (task == "poisson" and domain.range[0] < 0):
                raise SettingError(f"The schema's range for {name!r} does not suit the task.")
            return Target(name, "poisson" if task == "poisson" else "regression")
        if task in ("regression", "poisson"):
            raise SettingError(f"For a {task} task, give {name!r} a range in the schema.")
        classes = _classes(domain.categories, domain.names)
        if len(classes) < 2 or (task == "binary" and len(classes) > 2):
            raise SettingError(f"The schema lists the wrong number of classes for {name!r}.")
        # A scorecard's bad outcome is not left to the alphabet, unless it is a "yes".
        is_worded = self.model_name == "scorecard" and None in map(truth, domain.names)
        listed = domain.names if self.keeps_order or is_worded else ()
        classes = in_declared_order(classes, listed, self.positive or None)
        return Target(name, "binary" if len(classes) == 2 else "multiclass", classes)

    def allowance(self, site: str, limits: Limits) -> float:
        """The most that the job may cost a site."""
        return limits.allowance(self.privacy.epsilon_at(site), self.privacy.max_delta)

    def demands(self, columns: Sequence[str]) -> Demands:
        return Demands(
            self.action,
            [*self.special, *self.features(columns)],
            model=self.model_name,
            is_private=True,
            person=self.privacy.person,
        )

    def text_columns(self) -> Sequence[str]:
        """Dates are among them, since the schema says how they are written."""
        domains = self.privacy.schema.columns
        texts = [name for name, domain in domains.items() if domain.kind != "number"]
        is_text = set(map(fold, texts)).__contains__
        special = [name for name in self.special if name != self.label or is_text(fold(name))]
        return [*self.features(texts), *special, *map(IdName, filter(None, [self.privacy.person]))]

    def marks(self) -> Marks:
        schema = self.privacy.schema
        names = [*self.features(list(schema.columns)), *filter(None, [self.label])]
        return {fold(name): schema[name].decimal for name in names if schema[name].kind == "number"}

    def read_table(self, read: Read) -> Table:
        """The table in the schema's kinds. No cell affects how another is read, or is refused."""
        table = read(self.text_columns(), self.marks())
        used = [*self.features(table.names), *([self.label] if self.label else [])]
        columns = {fold(name): table.stored(name) for name in table.names}
        for name in used:
            domain, column = self.privacy.schema[name], table[name]
            fitted = domain.fit_label(column) if name == self.label else domain.fit(column)
            if (
                n_lost := (fitted.missing() & ~column.missing()).sum()
            ) > _NOTABLE_MISFITS * table.n_rows:
                log.warning(_MISFIT, f"{n_lost / table.n_rows:.0%}", name, _REMEDIES[domain.kind])
            words = column.levels, domain.names
            if domain.categories and places_of(*words) != places_of(*words, by_cell=True):
                log.warning("Column %r has only one of T and F, which is taken as a flag.", name)
            if table.n_rows >= MIN_ROWS and column.missing().mean() > 0.9:
                log.warning("Column %r is mostly blank.", name)
            elif domain.kind == "number" and _is_mostly_outside(column, *domain.bounds):
                log.warning("Column %r is mostly outside the schema's range.", name)
            columns[fold(name)] = fitted
        for name in without(self.special, used):
            columns[fold(name)] = table[name].as_text()
        return Table({name: columns[fold(name)] for name in table.names}, table.n_rows)


class SupervisedJob(PrivateJob, kw_only=True):
    may_weigh_sites: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.target()


def take_privacy(given: dict[str, Any], person: str | None, aliases: Aliases) -> Privacy | None:
    """Removes its own values from `given`. None if there is no epsilon."""
    values = {name: given.pop(name) for name in Privacy.__struct_fields__ if name in given}
    called = {name: aliases.get(name, name) for name in Privacy.__struct_fields__}
    if "epsilon" not in values:
        if values:
            raise SettingError(f"{called[min(values)]} applies only with {called['epsilon']}.")
        return None
    if "schema" not in values:
        raise SettingError(
            f"{called['epsilon']} needs {called['schema']}: the columns' public ranges and "
            "categories. `hedgerow schema` drafts one."
        )
    if person is None and "max_rows_per_person" in values:
        raise SettingError(f"{called['max_rows_per_person']} applies only with {called['person']}.")
    values |= {"schema": Schema.of(values["schema"]), "person": person}
    privacy = checked(Privacy, values, aliases)
    if max(privacy.site_epsilons.values(), default=0) > privacy.epsilon:
        raise SettingError(f"A site's epsilon cannot be more than {called['epsilon']}.")
    return privacy


def job_fields(
    privacy: Privacy, roles: Roles, task: WantedTask, aliases: Aliases
) -> dict[str, Any]:
    """Those that every `PrivateJob` has."""
    for role in ("event", "entry", "weight", "offset"):
        if getattr(roles, role):
            raise SettingError(f"{aliases.get(role, role)} does not apply with an epsilon.")
    for name in roles.categorical:
        if not privacy.schema[name].categories:
            raise SettingError(f"For {name!r} to be categorical, list its values in the schema.")
    return {
        "privacy": privacy,
        "label": roles.label or None,
        "task": task,
        "validation": roles.validation,
        "drop": roles.drop,
        "positive": roles.positive,
    }


def private_settings(
    kind: type[Settings], model: str, given: Mapping[str, Any], task: WantedTask, aliases: Aliases
) -> Settings:
    """A private model has fewer settings than an ordinary one, and the others are refused."""
    given = {**given, "model": model} if "model" in kind.__struct_fields__ else dict(given)
    if model == "kmeans" and task:
        raise SettingError("k-means has no label, so a task does not apply.")
    if model == "linear" and given.pop("l1_regularization", 0):
        raise SettingError("An L1 penalty does not apply with an epsilon. An L2 penalty does.")
    if "n_iter_no_change" in given:
        raise SettingError(
            "Early stopping does not apply with an epsilon, which fixes how long training lasts. "
            f"Leave out {aliases.get('n_iter_no_change', 'n_iter_no_change')}."
        )
    if odd := [name for name in given if name not in kind.__struct_fields__]:
        raise SettingError(f"{aliases.get(odd[0], odd[0])} does not apply with an epsilon.")
    return checked(kind, given, aliases)


@dataclass(frozen=True)
class PrivateRows:
    """All of a site's rows. Those that must not count have no weight, and are not left out."""

    columns: list[NDArray[np.float32]]  # as a model sees them, within bounds or NaN
    labels: NDArray[np.float64]  # class numbers, or values within the range; zeros if no label
    weights: NDArray[np.float64]  # those of one person add up to no more than the cap
    held_back: NDArray[np.bool_]

    @classmethod
    def of(
        cls, job: PrivateJob, table: Table, features: Sequence[str], secret: bytes
    ) -> "PrivateRows":
        """`table` is from `job.read_table`. A row with no label or no person does not count."""
        labels, counts = np.zeros(table.n_rows), np.ones(table.n_rows, bool)
        if job.label:
            target, column = job.target(), table[job.label]
            counts &= ~column.missing()
            if target.classes:  # which are sorted, as the schema's need not be
                places = [_class_number(target, name) for name in column.levels]
                column = Column("number", np.array(places, np.float64)[column.values])
            labels = np.where(counts, column.values, job.privacy.schema[job.label].bounds[0])
        units = np.arange(table.n_rows)
        if job.privacy.person:
            people = table[job.privacy.person]
            counts &= ~people.missing()
            _, merged = np.unique([*map(fold, people.levels), ""], return_inverse=True)
            units = merged[people.values]
        # Contribution bounding, by weights: dropping a person's other rows would waste them.
        sizes = np.bincount(units, counts)
        weights = counts / np.maximum(sizes / job.privacy.max_rows_per_person, 1)[units]

        if isinstance(job.validation, str):
            held_back = truths(table[job.validation]) == 1
        else:
            draws = np.random.default_rng(int.from_bytes(secret)).random(len(sizes))
            held_back = draws[units] < (job.validation or 0)
        return cls([_encoded(table[name]) for name in features], labels, weights, held_back)

    def digest(self, secret: bytes) -> bytes:
        digest = hashlib.sha256(secret)
        for values in (*self.columns, self.labels, self.weights, self.held_back):
            digest.update(np.ascontiguousarray(values).data)
        return digest.digest()


def _is_mostly_outside(column: Column, low: float, high: float) -> bool:
    n_outside = int(np.count_nonzero((column.values < low) | (column.values > high)))
    return column.kind == "number" and n_outside >= max(MIN_ROWS, column.n_rows / 2)


def _encoded(column: Column) -> NDArray[np.float32]:
    return np.where(column.missing(), np.nan, column.values).astype(np.float32)


def _classes(categories: Sequence[Class], names: Sequence[str]) -> tuple[Class, ...]:
    kinds = set(map(type, categories))
    if kinds == {int, float}:
        return tuple(sorted(map(float, categories)))
    return tuple(sorted(categories if len(kinds) == 1 else names))


def _class_number(target: Target, name: str) -> int:
    return list(map(format_value, target.classes)).index(name)
