"""Holding a job against a site's study: first at each site, then over all horizontal sites' rows.

The second step is a protocol of its own, which comes before the job's wherever the floor binds.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import msgspec
import numpy as np

from hedgerow.data.deriving import subset_columns
from hedgerow.data.roles import Named, without
from hedgerow.data.schema import Read
from hedgerow.data.study import Study
from hedgerow.data.table import Table, fold
from hedgerow.disclosure.floor import counted
from hedgerow.disclosure.scope import (
    DISTINCT,
    Scope,
    TableProfile,
    contradictions,
    listed_venn,
    n_incomplete,
    non_features,
    refusal_of_feature,
    undeclared,
    unused_roles,
)
from hedgerow.disclosure.sets import Comparisons, Rows, Venn
from hedgerow.errors import DataError, PolicyError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.floor import Floor
from hedgerow.federation.job import Demands, Job
from hedgerow.federation.messages import Message, require
from hedgerow.federation.secure_sum import Integers
from hedgerow.models.settings import TreeSettings
from hedgerow.protocols.horizontal.dp.job import PrivateJob
from hedgerow.protocols.horizontal.evaluation import EvaluationJob
from hedgerow.protocols.horizontal.job import RowsJob
from hedgerow.protocols.horizontal.kaplan_meier import KaplanMeierJob
from hedgerow.protocols.horizontal.regression import LinearJob
from hedgerow.protocols.horizontal.setup.columns import site_list
from hedgerow.protocols.horizontal.trees.local_forest import LocalForestJob
from hedgerow.protocols.scoring.joint import JointScoringJob
from hedgerow.protocols.scoring.online import ServingJob
from hedgerow.protocols.vertical.alignment import holds_label
from hedgerow.protocols.vertical.job import OwnNames, SealedJob, VerticalJob
from hedgerow.protocols.vertical.label_led.job import LabelLedJob
from hedgerow.protocols.vertical.linear.job import VerticalLinearJob
from hedgerow.protocols.vertical.two_party.protocol import TwoPartyJob
from hedgerow.runtime.cluster.table import each_shard
from hedgerow.runtime.policy import SEALED_REMEDY, Policy
from hedgerow.statistics.balance import BalanceJob
from hedgerow.statistics.job import StatisticsJob

log = logging.getLogger(__name__)
REFUSAL = "Its study refuses the job."
_NO_SITE = ""
CompleteSets = Annotated[tuple[Rows, ...], msgspec.Meta(max_length=2000)]


class StudyCopy(Message):
    digests: Annotated[dict[str, str], msgspec.Meta(max_length=100)]
    texts: tuple[str, ...] = ()  # the site's unlisted features of text
    summarised: tuple[str, ...] = ()  # its columns, in statistics on a subset
    complete_sets: CompleteSets | msgspec.UnsetType = msgspec.UNSET  # for a job on complete cases


class Texts(Message):
    names: tuple[str, ...]
    summarised: tuple[str, ...] = ()
    complete_sets: CompleteSets | msgspec.UnsetType = msgspec.UNSET


class Settled(Message):
    """The job's sets of rows have passed the sites' comparisons."""


def is_horizontal(job: Job) -> bool:
    return not isinstance(job, VerticalJob | JointScoringJob | ServingJob)


def compares_values(job: Job) -> bool:
    """Whether sites hold their columns against each other's before the job."""
    return job.has_all_members if isinstance(job, LocalForestJob) else isinstance(job, RowsJob)


def coordinate(job: Job, sites: CoordinatorChannel, early: Mapping[str, StudyCopy] = {}) -> None:
    """`early` has the sites' copies, if they came with the handshake."""
    if not (sites.floor.binds and is_horizontal(job)):
        return
    copies = early or sites.gather(StudyCopy)
    if problems := differences(copies):
        raise PolicyError("\n".join(problems))
    if not isinstance(job, PrivateJob):
        texts = {name for copy in copies.values() for name in copy.texts}
        summarised = {name for copy in copies.values() for name in copy.summarised}
        sets = tuple(
            sorted({rows for copy in copies.values() for rows in copy.complete_sets or ()})
        )
        sites.broadcast(
            Texts(tuple(sorted(texts)), tuple(sorted(summarised)), sets or msgspec.UNSET)
        )
        sites.conclusion(Settled)


def differences(copies: Mapping[str, StudyCopy]) -> list[str]:
    """How each group of sites' copies of the study differ from the commonest."""
    groups: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for site, copy in copies.items():
        groups.setdefault(tuple(sorted(copy.digests.items())), []).append(site)
    usual, *others = sorted(groups, key=lambda digests: -len(groups[digests])) or [()]
    problems = []
    for digests in others:
        keys = sorted({key for key, _ in set(digests) ^ set(usual)})
        where = f"in {', '.join(map(repr, keys))}"
        problems.append(
            f"The study at {site_list(groups[digests])} differs from that at "
            f"{site_list(groups[usual])}, {where}. Sites with the same columns need the same study."
        )
    return problems


@dataclass
class Admission:
    """A job as one site will do it."""

    job: Job
    site: str
    study: Study  # the job's own roles, if the site has none
    whole: Table
    named: Named  # the roles that the job gives this site's columns
    demands: Demands
    scope: Scope
    objections: list[str] = field(default_factory=list)
    secret_objections: list[str] = field(default_factory=list)  # a partner's names stay with it
    notes: list[str] = field(default_factory=list)
    has_study: bool = False  # of its own
    sent: StudyCopy | None = None
    complete_sets: Sequence[Rows] = ()  # behind exact results: earlier jobs', and then this one's

    @classmethod
    def of(cls, job: Job, whole: Table, site: str, own_study: Study | None) -> "Admission":
        """Looks at names alone."""
        if isinstance(job, EvaluationJob):
            job = job.under(own_study, whole.names)
        named = job.named
        names = without(whole.names, subset_columns(whole))
        if isinstance(job, VerticalJob):
            job = msgspec.structs.replace(job, own_names=OwnNames.of(site, names, own_study))
            is_declared = own_study is None or own_study.declares("label", job.roles.label)
            if job.label_site is None and not is_declared:
                job = msgspec.structs.replace(job, label_site=_NO_SITE)
            if not holds_label(job, whole, site):
                named = [(role, name) for role, name in named if role == "id"]
        if isinstance(job, JointScoringJob) and job.part.label and job.form == "metrics":
            named = [*named, ("label", job.part.label.target.name)]
        study = own_study or Study.declaring(named)
        keys = study.names("person") or study.names("id")
        if isinstance(job, JointScoringJob):
            job = msgspec.structs.replace(job, person_columns=tuple(keys))
            job = msgspec.structs.replace(job, groups=dict(study.reasons) or msgspec.UNSET)
        if isinstance(job, KaplanMeierJob | StatisticsJob | BalanceJob):
            declared = sorted(study.names("groups", "treatment"), key=fold)
            groups = (*declared, *sorted(subset_columns(whole)))
            job = msgspec.structs.replace(job, declared_groups=groups)
        if isinstance(job, LinearJob):
            job = msgspec.structs.replace(job, has_person=bool(study.person) or msgspec.UNSET)
        scope = Scope(keys, job.subset or None, is_private=isinstance(job, PrivateJob))
        scope = replace(scope, keeps_subsets=hasattr(job, "declared_groups"))
        admission = cls(job, site, study, whole, named, job.demands(names), scope)
        admission.has_study = own_study is not None
        admission.objections += admission._objections()
        admission._withhold(non_features(study, in_statistics=admission._is_statistics))
        admission._note_unused_roles()
        return admission

    @property
    def columns(self) -> list[str]:
        """All that the job uses here, in any role, whatever it drops."""
        return list(dict.fromkeys([*self.demands.columns, *(name for _, name in self.named)]))

    @property
    def table(self) -> Table:
        """All the rows, with the columns that the job may see."""
        return self.whole.without(*self.scope.left_out, *subset_columns(self.whole))

    def refuse(self, others: Sequence[PolicyError] = ()) -> None:
        """If there is any objection, of the study's or `others`, raise them all."""
        refusals = [*others]
        if self.objections:
            public = " ".join([REFUSAL, *dict.fromkeys(self.objections)])
            refusals.insert(0, PolicyError(public, private=" ".join(self.secret_objections)))
        if refusals:
            privates = (refusal.private for refusal in refusals)
            raise PolicyError(
                " ".join(refusal.public for refusal in refusals), private=" ".join(privates)
            )

    def require_consent(self, policy: Policy | None, floor: Floor) -> None:
        """For what needs this site's own policy, even if only another site's floor binds."""
        job = self.job
        if not (floor.binds and isinstance(job, VerticalJob)):
            return
        policy = policy or Policy()
        if not holds_label(job, self.whole, self.site):
            if getattr(job, "shows_weighted_totals", False) and not policy.allow_weights:
                raise PolicyError(
                    "With weights or an offset of the label holder's choice, the totals that it "
                    "learns can rest on a few people. Leave them out, or give the partner a policy "
                    "with allow_weights = true."
                )
            return
        is_weighted = isinstance(job.settings, TreeSettings) and job.settings.class_weight
        if is_weighted and not policy.allow_class_weights:
            raise PolicyError(
                "With class weights, the trees' shapes show the partners who is in the heavier "
                "class. Leave them out, or give the label holder a policy with "
                "allow_class_weights = true."
            )
        if (
            isinstance(job, LabelLedJob)
            and job.shows_samples
            and not policy.allow_gradient_sampling
        ):
            raise PolicyError(
                "Under secureboost, a subsample shows the partners most of the labels, whether or "
                "not it is drawn by gradient. Leave it out, or give the label holder a policy with "
                "allow_gradient_sampling = true."
            )

    def guard_columns(self, policy: Policy, n_sites: int) -> None:
        """A partner's guards against a model that the label holder could solve for its cells."""
        job, is_guarded = self.job, not policy.allow_few_columns
        if isinstance(
            job, TwoPartyJob
        ):  # this one needs the common rows, so the protocol applies it
            self.job = msgspec.structs.replace(job, limits_leaves=is_guarded)
        if (
            is_guarded
            and isinstance(job, VerticalLinearJob)
            and not holds_label(job, self.whole, self.site)
        ):
            job.require_varied_partner(self.scope.view(self.whole), self.site, n_sites - 2)

    def read(self, read: Read) -> None:
        """Read the columns that the job uses, as it would have them."""
        hidden = [*self.scope.left_out, *subset_columns(self.whole)]
        table = self.job.read_table(
            lambda as_text, marks=None: read(as_text, marks).without(*hidden)
        )
        keys = () if self.scope.is_private else self.scope.keys
        for holder, name in [*((table, n) for n in self.columns), *((self.whole, n) for n in keys)]:
            try:
                holder[name]
            except DataError as error:
                if self.demands.hides_columns and name in holder:
                    raise DataError(
                        "One of its columns cannot be read.", private=str(error)
                    ) from None
                raise
        if self.scope.is_private:  # its draws are its own, so no cell of a key can refuse it
            self.whole = self.whole.with_columns({n: table.stored(n) for n in table.names})
            self.scope = replace(self.scope, keys=())
        domains = {name: self.study.domain(name) for name in self.columns}
        listed = {name: domain for name, domain in domains.items() if domain}
        self.scope = replace(self.scope, listed=listed)

    def settle_alone(self, floor: Floor) -> None:
        """For a site that needs no other's rows to decide."""
        comparisons, texts = self._comparisons(floor), self._texts()
        survey = self._survey(comparisons, texts)
        comparisons.require_sizes(survey.venn.counts)
        comparisons.require_apart(survey.venn)
        unlisted = [name for name, has in survey.has_unlisted.items() if has]
        self._settle([name for name in texts if survey.is_distinct(name)], unlisted)

    def send_copy(self, coordinator: SiteChannel) -> StudyCopy:
        texts = [] if self.scope.is_private else list(map(fold, self._texts()))
        is_summary = isinstance(self.job, StatisticsJob) and self.scope.subset is not None
        summarised = tuple(map(fold, self.demands.columns if is_summary else ()))
        sets = tuple(self.complete_sets if self._complete_columns() else ())
        self.sent = StudyCopy(self.study.digests(), tuple(texts), summarised, sets or msgspec.UNSET)
        coordinator.send(self.sent)
        return self.sent

    def settle_jointly(self, coordinator: SiteChannel) -> None:
        """The sites' side of `coordinate`."""
        _, texts, summarised, own_sets = msgspec.structs.astuple(
            self.sent or self.send_copy(coordinator)
        )
        is_summary = isinstance(self.job, StatisticsJob) and self.scope.subset is not None
        complete = self._complete_columns()
        if self.scope.is_private:
            return
        everyones, columns, sets = msgspec.structs.astuple(coordinator.receive(Texts))
        is_whole = set(texts) <= set(everyones) and set(summarised) <= set(columns)
        require(is_whole, "this site's columns were not passed on")
        require(
            set(own_sets or ()) <= set(sets or ()), "this site's earlier sets were not passed on"
        )
        require(is_summary or not columns, "only statistics on a subset summarise columns")
        comparisons = self._comparisons(coordinator.floor)._replace(summarised=columns)
        listed = sorted(map(fold, self.study.columns))
        if compares_values(self.job):  # which no site does for a training set that is too small
            comparisons = comparisons._replace(used=[*comparisons.used, ()])
        survey = self._survey(comparisons, texts)
        verdicts = [survey.is_distinct(name) if name in texts else None for name in everyones]
        unlisted = {fold(name) for name, has in survey.has_unlisted.items() if has}
        flags = [
            [verdict is True for verdict in verdicts],
            [verdict is False for verdict in verdicts],
        ]
        flags.append([name in unlisted for name in listed])
        counts, distinct, repeating, strays, *incomplete = coordinator.hidden_total(
            counted(coordinator, np.minimum(survey.venn.counts, coordinator.floor.rows)),
            *((Integers((len(row),), 32), np.array(row, np.int64)) for row in flags),
            *(self._incomplete_rows(coordinator) if complete else ()),
        )
        comparisons.require_sizes(counts)
        if self.demands.strategy != "joint" or self.demands.singles_out_a_site:
            comparisons.require_apart(survey.venn)
        comparisons.require_apart(survey.venn, coordinator)
        if isinstance(self.job, StatisticsJob):
            thin = comparisons.thin_columns(survey.venn, coordinator)
            self.job = msgspec.structs.replace(self.job, thin_columns=tuple(thin))
        self._settle(
            [everyones[at] for at in np.flatnonzero((distinct > 0) & (repeating == 0))],
            [listed[at] for at in np.flatnonzero(strays)],
        )
        if incomplete:
            if complete != self._complete_columns():  # a column has just been left out
                incomplete = coordinator.hidden_total(*self._incomplete_rows(coordinator))
            standing = self._standing(
                int(incomplete[0]), int(incomplete[1]), sets or (), coordinator
            )
            self.job = msgspec.structs.replace(self.job, standing=standing)
        coordinator.conclude(Settled())

    def _complete_columns(self) -> list[str]:
        return getattr(self.job, "complete_columns", lambda _: [])(self.table.names)

    def _incomplete_rows(self, coordinator: SiteChannel) -> list[tuple[Integers, Any]]:
        """For a hidden total of them all, and of those that count towards the floor."""
        own = sum(each_shard(self.whole, n_incomplete, self.scope, self._complete_columns()))
        return [(Integers((), 32), own), counted(coordinator, own)]

    def _standing(
        self, n_rows: int, n_counted: int, earlier: Sequence[Rows], coordinator: SiteChannel
    ) -> int | str:
        """Of a job's complete cases, given the rows that they leave out. See `blanks.py`."""
        if n_counted < coordinator.floor.rows:
            return "near" if n_counted else n_rows
        terms = self.study, self.named, self.scope.subset, coordinator.floor
        sets = Comparisons.of(*terms, self._complete_columns(), earlier)._replace(adjustments=())
        if len(sets.declared) > 2:  # besides the whole table and the complete cases
            venn = Venn.joined(each_shard(self.whole, listed_venn, self.study, sets))
            if not sets.are_apart(venn, coordinator):
                return "near"
        self.complete_sets = [*earlier, *sets.used]
        return n_rows

    @property
    def _is_statistics(self) -> bool:
        return self.demands.action == "stats"

    def _objections(self) -> Iterator[str]:
        job, study, subset = self.job, self.study, self.job.subset
        yield from undeclared(study, self.named)
        if subset is not msgspec.UNSET and not is_horizontal(job):
            yield "Subsets are for sites with the same columns, and do not go with an id."
        elif subset is not msgspec.UNSET and subset not in study.subsets:
            others = f", only {', '.join(map(repr, study.subsets))}" if study.subsets else ""
            yield f"It has no subset {subset!r} under [subsets]{others}."
        if isinstance(job, VerticalJob) and not study.person and _may_split_people(job, self.named):
            yield (
                "With an id of several columns, one person's rows could be on both sides of the "
                "validation split. Name the person's column, with --person or in the study."
            )
        if study.sealed and self.demands.shows_split_sums:
            yield f"It demands sealed training (sealed = true): {SEALED_REMEDY}"
        if isinstance(job, PrivateJob):
            yield from contradictions(study, job.privacy.schema, self.demands.columns)
            if study.private and study.person and not job.privacy.person:
                yield f"Its unit of privacy is a person: name {study.only('person')!r} as such."
        elif study.private and not is_horizontal(job):
            yield (
                "It demands differential privacy (private = true), which no job with an id gives: "
                "even noisy buckets show exactly who is in the table. To bound what buckets tell "
                "of its cells, the site can set a budget under [privacy] in its policy instead."
            )
        elif study.private:
            yield "It demands differential privacy (private = true): give an epsilon."

    def _withhold(self, reasons: Mapping[str, str]) -> None:
        """Rule 6: stop if the job named such a column as a feature, and otherwise say so."""
        features = without(self.demands.columns, [name for _, name in self.named])
        carried = (feature.name for feature in self.job.model_features)
        insisted = set(map(fold, [*self.job.named_features, *carried]))
        left_out = []
        for name in features:
            if not (reason := reasons.get(fold(name))):
                continue
            if fold(name) in insisted:
                self._object(refusal_of_feature(name, reason))
            elif self.demands.action in ("train", "stats"):
                left_out.append(name)
                self._note(f"Column {name!r} is left out, since it is {reason}.", "leaves out")
        self.scope = self.scope.without(left_out)
        if left_out:
            self.demands = self.job.demands(self.table.names)

    def _note_unused_roles(self) -> None:
        """A weight or an offset may also be a feature, but seldom is meant to be."""
        features = without(self.demands.columns, [name for _, name in self.named])
        for name, role in unused_roles(self.study, features):
            if self.demands.action == "train":
                self._note(
                    f"Column {name!r} is used as a feature, though the study declares it as "
                    f"{role}. If that is not meant, give it that role or drop it.",
                    f"declares as {role}, and the job uses as a feature,",
                )

    def _object(self, objection: str) -> None:
        if self.demands.hides_columns:
            self.secret_objections.append(objection)
            objection = "It names a column that cannot be a feature there: ask the site which."
        self.objections.append(objection)

    def _note(self, note: str, verb: str) -> None:
        if self.demands.hides_columns:
            log.info("%s", note)
            note = f"The study of site {self.site!r} {verb} some of its columns. Its log has which."
        self.notes.append(note)

    def _texts(self) -> list[str]:
        """The features that are text, and that the study does not list."""
        if self.demands.action != "train" or (isinstance(self.job, SealedJob) and self.job.part):
            return []
        others = [*(name for _, name in self.named), *self.study.columns]
        return [n for n in without(self.demands.columns, others) if self.whole[n].kind == "text"]

    def _comparisons(self, floor: Floor) -> Comparisons:
        comparisons = Comparisons.of(self.study, self.named, self.scope.subset, floor)
        return comparisons if is_horizontal(self.job) else comparisons._replace(adjustments=())

    def _survey(self, comparisons: Comparisons, texts: Sequence[str]) -> TableProfile:
        return TableProfile.joined(
            each_shard(self.whole, TableProfile.of, self.scope, comparisons, texts)
        )

    def _settle(self, distinct: Sequence[str], unlisted: Sequence[str]) -> None:
        """Of the columns that are nearly all distinct, and those that have unlisted values."""
        self._withhold(dict.fromkeys(map(fold, distinct), DISTINCT))
        for name in (name for name in self.scope.listed if not without([name], unlisted)):
            fault = f"Column {name!r} has values that the study does not list"
            if without([name], [column for _, column in self.named]):
                self._note(f"{fault}, which count as missing.", "takes as missing some values in")
            else:
                self.objections.append(f"{fault}; adding them to its categories would permit them.")
        self.refuse()


def settle_samples(admissions: Sequence[Admission]) -> None:
    """Choose the columns as sites would together, from tables that are all at hand."""
    surveys = [admitted._survey(Comparisons(), admitted._texts()) for admitted in admissions]
    verdicts = {(fold(n), survey.is_distinct(n)) for survey in surveys for n in survey.levels}
    distinct = [name for name, is_so in verdicts if is_so and (name, False) not in verdicts]
    unlisted = [name for survey in surveys for name, has in survey.has_unlisted.items() if has]
    for admission in admissions:
        admission._settle(distinct, unlisted)


def _may_split_people(job: VerticalJob, named: Named) -> bool:
    has_label = any(role == "label" for role, _ in named)
    return has_label and len(job.id_columns) > 1 and job.roles.validation_share is not None


def copy_of(study: Study | None, job: Job) -> StudyCopy:
    return StudyCopy((study or Study.declaring(job.named)).digests())
