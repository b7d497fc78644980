"""Data validation at a site.

Before a job, a site checks its values against its study, against the job's model and, in horizontal
training, against the other sites' by secure aggregation. After training, the sites pool the column
profiles (`Usual`) that the model stores, for checking the tables that it later scores.
"""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hedgerow.data.checks import (
    MIN_ROWS,
    N_INDICATORS,
    POOLED,
    WIDTH,
    Counts,
    Finding,
    against_model,
    against_others,
    against_study,
    as_declared,
    common_options,
    histograms,
    indicators_of,
    local_profiles,
    mark_replaced,
    profile_of,
    refusal,
    split_findings,
    with_profiles,
)
from hedgerow.data.encoding import ColumnProfile, Feature
from hedgerow.data.roles import without
from hedgerow.data.schema import Domain
from hedgerow.data.source import ReadOptions
from hedgerow.data.table import Kind, Table, fold
from hedgerow.disclosure.scope import Scope
from hedgerow.errors import DataError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.handshake import introduce_sites
from hedgerow.federation.job import Job
from hedgerow.federation.messages import Message, require
from hedgerow.federation.secure_sum import Integers
from hedgerow.models.fitted import AnyModel, with_features
from hedgerow.protocols.horizontal.dp.job import PrivateJob
from hedgerow.protocols.horizontal.job import RowsJob
from hedgerow.protocols.horizontal.parametric import Agreement
from hedgerow.protocols.horizontal.regression import LinearJob
from hedgerow.protocols.horizontal.setup import columns
from hedgerow.protocols.horizontal.setup.target import ClassVotes, class_rows, has_amounts
from hedgerow.protocols.horizontal.trees.local_forest import LocalForestJob
from hedgerow.protocols.vertical.job import VerticalJob
from hedgerow.runtime import admission
from hedgerow.runtime.admission import Admission, compares_values
from hedgerow.runtime.cluster.table import each_shard
from hedgerow.statistics.job import StatisticsJob

log = logging.getLogger(__name__)
_MOST_WORDS = 64  # in a column of flags
_CLASSIFYING = ("classification", "binary", "multiclass")
_CODED_APART = "lacks classes that other sites have, and has others, as if coded another way"


class Compared(Message):
    """The sites have finished comparing their values."""


class Inspected(NamedTuple):
    """What a site keeps for `settle`."""

    kinds: Mapping[str, Kind] = {}  # of the features, by folded name
    tallies: Counts = np.zeros((0, WIDTH), np.int64)
    read: ReadOptions = ReadOptions()
    totals: Any = ()  # a list that gets the tallies' total, if it joins one of the job's


def inspect_alone(admitted: Admission, floor: int) -> None:
    """Check the values against the study and the model. This reads the whole table, so that no
    choice of ids can aim the answer at one person."""
    job, scope, enough = admitted.job, admitted.scope, max(floor, MIN_ROWS)
    # A fold may be a whole site, which is rightly unlike the rest.
    features = () if getattr(job, "test_fold", None) else job.model_features
    most_blanks = 0.25 if admitted.demands.hides_columns else 0.0
    roles = [name for _, name in admitted.named]  # in which one unlisted value is refused
    domains = {n: d for n, d in scope.listed.items() if d.range or without([n], roles)}
    checks = {} if scope.is_private else domains, features, enough, most_blanks
    first, *rest = each_shard(admitted.whole, _findings, scope, *checks)
    shared = [{(f.column, f.problem) for f in found} for found in rest]
    findings = (f for f in first if all((f.column, f.problem) in problems for problems in shared))
    _report(admitted, findings, floor)


def settle_alone(admitted: Admission, read: ReadOptions, floor: int) -> None:
    """Profile the columns of a site that makes its own part of a model. A local forest stores no
    figures, since it must be the same after a site has left as if that had never joined."""
    if not isinstance(admitted.job, VerticalJob | LocalForestJob):
        return
    names = without(admitted.demands.columns, [name for _, name in admitted.named])
    table = admitted.whole
    if isinstance(admitted.job, VerticalJob):
        found = local_profiles(admitted.scope.view(table), names, floor)
    else:
        found = {
            fold(n): ColumnProfile(day_first=table[n].day_first, is_measured=False) for n in names
        }
    own = {n: as_declared(found.get(fold(n)), table[n].kind, read) for n in names}
    admitted.whole = table.with_metadata(
        usual={name: stored for name, stored in own.items() if stored}
    )


def _findings(
    table: Table,
    scope: Scope,
    domains: Mapping[str, Domain],
    features: Sequence[Feature],
    enough: int,
    most_blanks: float,
) -> list[Finding]:
    found = [*against_study(domains, scope.rows(table), enough)] if domains else []
    if features:
        found += against_model(features, scope.view(table), enough, most_blanks)
    return found


def _report(admitted: Admission, findings: Iterable[Finding], floor: int) -> None:
    site, demands = admitted.site, admitted.demands
    refusals, doubts = split_findings(findings, admitted.study.unchecked)
    is_private = demands.is_private or demands.local_epsilons is not None
    if is_private or demands.action == "stats":  # statistics are how one finds out what is wrong
        refusals, doubts = [], refusals + doubts
    if refusals and demands.hides_columns:
        raise DataError(
            "One of its columns is mostly unknown, blank or out of range. Its log has which.",
            private=str(refusal(refusals, _remedy(admitted, refusals))),
        )
    if refusals:
        raise refusal(refusals, _remedy(admitted, refusals))
    for finding in doubts:
        is_secret = is_private or finding.n_rows < floor
        is_only_here = is_secret or demands.hides_columns
        level = logging.WARNING if is_only_here else logging.INFO
        log.log(level, "At site %r: %s %s", site, finding.sentence, finding.example)
        if not is_only_here:
            admitted.notes.append(f"At site {site!r}, column {finding.column!r} {finding.problem}.")
        elif not is_secret:
            admitted.notes.append(
                f"Site {site!r} has a column that looks wrong. Its log has which."
            )


def _remedy(admitted: Admission, refusals: Sequence[Finding]) -> str:
    """What to add to the study to permit the job, with "..." for the columns' names."""
    roles = [(role, json.dumps(name, ensure_ascii=False)) for role, name in admitted.named]
    fault, key, value = "Correct the table, or if it is right", "unchecked", "[...]"
    if refusals[0].problem == _CODED_APART:
        fault = "Write it alike at all sites, or if these are all different classes"
        label = json.dumps(refusals[0].column, ensure_ascii=False)
        key, value = f"columns.{label}.categories", "[every class]"
    if admitted.has_study:
        return f"{fault}, add `{key} = {value}` to the study."
    lines = ", ".join(f"`{role} = {name}`" for role, name in roles)
    return (
        f"{fault}, give --study (in Python, `study=` of `simulate`) a file with "
        f"{lines}{' and ' * bool(lines)}`{key} = {value}`."
    )


def _is_batched(job: Job) -> bool:
    """A regression has so few round trips that these would be a large part of them. So its study
    and columns travel with the handshake, and the totals here join the job's own."""
    return isinstance(job, LinearJob)


def coordinate_set_up(job: Job, sites: CoordinatorChannel) -> None:
    """All that comes between the invitation and the job's own protocol."""
    if not _is_batched(job):
        introduce_sites(sites)
        admission.coordinate(job, sites)
        coordinate(job, sites)
        return
    copies, described = sites.gather(admission.StudyCopy), sites.gather(columns.Columns)
    introduce_sites(sites)
    _agree(described, sites)
    admission.coordinate(job, sites, copies)


def coordinate(job: Job, sites: CoordinatorChannel) -> None:
    """Agree on the columns' kinds and spellings, and carry the sites' comparison of values."""
    if not _agrees_on_columns(job):
        return
    _agree(sites.gather(columns.Columns), sites)
    if compares_values(job) and len(sites.names) > 1:
        sites.conclusion(Compared)


def _agree(described: Mapping[str, columns.Columns], sites: CoordinatorChannel) -> None:
    kinds, flags = columns.shared_kinds(described), columns.agreed_flags(described)
    read = common_options([site.read for site in described.values()])
    sites.broadcast(columns.Columns(kinds, flags=flags, read=read))


def during_handshake(
    meet: Callable[[], None],
    admitted: Admission,
    read: ReadOptions,
    coordinator: SiteChannel,
    is_dry_run: bool,
) -> columns.Columns | None:
    """`meet` the other sites. Returns the agreed columns, if the job has them this early."""
    if _is_batched(admitted.job) and not is_dry_run:
        admitted.send_copy(coordinator)
        return _share_columns(admitted, read, coordinator, meet)
    meet()
    return None


def _written(admitted: Admission) -> dict[str, str]:
    return {fold(name): name for name in admitted.demands.columns if name in admitted.table}


def _share_columns(
    admitted: Admission,
    read: ReadOptions,
    coordinator: SiteChannel,
    meanwhile: Callable[[], None] = lambda: None,
) -> columns.Columns:
    table, written = admitted.table, _written(admitted)
    own = columns.Columns(
        {name: table[name].kind for name in written},
        flags={} if admitted.scope.is_private else flags_of(admitted, written),
        read=common_options([read]),
    )
    coordinator.send(own)
    meanwhile()
    agreed = coordinator.receive(columns.Columns)
    require(agreed.kinds.keys() <= written.keys(), "a column to compare is not the job's")
    require(common_options([agreed.read, read]) == agreed.read, "that was not declared here")
    require(not (agreed.flags and admitted.scope.is_private), "a schema settles flags")
    return agreed


def inspect_jointly(
    admitted: Admission,
    read: ReadOptions,
    coordinator: SiteChannel,
    early: columns.Columns | None = None,
) -> Inspected:
    """The sites' side of `coordinate`. From here on, the job sees flags in the agreed words."""
    job, written = admitted.job, _written(admitted)
    if not _agrees_on_columns(job):
        return Inspected()
    agreed = early or _share_columns(admitted, read, coordinator)
    flags = {written[name]: words for name, words in agreed.flags.items() if name in written}
    admitted.scope = scope = replace(admitted.scope, flags=flags)
    roles = {fold(name) for _, name in admitted.named}
    kinds = {name: kind for name, kind in agreed.kinds.items() if name in written.keys() - roles}
    if not compares_values(job):
        return Inspected(kinds, read=agreed.read)

    assert isinstance(job, RowsJob)
    label = fold(job.roles.label)
    is_open = label in agreed.kinds and not admitted.study.domain(label)
    has_classes = is_open and job.task in (None, *_CLASSIFYING)
    may_be_amount = agreed.kinds.get(label) == "number" and job.task not in _CLASSIFYING
    compared: dict[str, Kind] = {**kinds, label: "number"} if may_be_amount else kinds
    shards = each_shard(admitted.whole, _tallies, scope, list(compared), label * has_classes)
    tallies = np.sum([tally for tally, _ in shards], axis=0)
    labels = ClassVotes([classes for _, classes in shards], coordinator.floor)
    floor, n_sites = coordinator.floor.rows, len(coordinator.names)
    own_votes = np.zeros((len(compared), N_INDICATORS), np.int64)
    for out, kind, tally in zip(own_votes, compared.values(), tallies, strict=True):
        out[:] = indicators_of(tally, kind, floor)

    def add(then: Callable[..., None], *counts: Counts) -> None:
        parts = [(Integers(own.shape, 32), own) for own in counts]
        if early:
            coordinator.defer(parts, then)
        else:
            then(*coordinator.hidden_total(*parts))

    def count(votes: Counts, label_votes: Counts) -> None:
        require(((own_votes <= votes) & (votes <= n_sites)).all(), "the sites' sums do not add up")
        if (pairs := labels.own_pairs(label_votes)) is None:
            judge(votes, label_votes)
        else:
            add(partial(judge, votes, label_votes), pairs)

    def judge(votes: Counts, label_votes: Counts, pairs: Counts | None = None) -> None:
        is_apart = labels.differ(label_votes, pairs, n_sites, job.task != "multiclass")
        if not early:
            coordinator.conclude(Compared())
        findings = [Finding(written[label], _CODED_APART, True)] if is_apart else []
        for (name, kind), tally, others in zip(
            compared.items(), tallies, votes - own_votes, strict=True
        ):
            if name == label and job.task is None and not has_amounts(label_votes):
                continue
            is_listed = name == label or name in map(fold, scope.coded)
            findings += against_others(written[name], kind, tally, others, floor, is_listed)
        _report(admitted, findings, floor)
        if early:  # the job has already taken the notes up to here
            coordinator.notes += admitted.notes

    if n_sites > 1:
        add(count, own_votes, labels.votes)
    inspected = Inspected(kinds, tallies[: len(kinds)], agreed.read, [])
    if early:
        coordinator.defer([_pooled_part(inspected)], inspected.totals.append, after=Agreement)
    return inspected


def _pooled_part(inspected: Inspected) -> tuple[Integers, Counts]:
    ours = inspected.tallies[:, POOLED]
    return Integers(ours.shape, 32), ours


def flags_of(admitted: Admission, names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """How the site writes those of these columns that are flags in words."""
    texts = [name for name in names if admitted.whole[name].kind == "text"]
    shards = each_shard(admitted.whole, _few_levels, texts) if texts else []
    listed = {fold(name): domain.names for name, domain in admitted.scope.coded.items()}
    found = {n: listed.get(fold(n)) or {v for levels in shards for v in levels[n]} for n in texts}
    return columns.flags_among({n: words for n, words in found.items() if len(words) < _MOST_WORDS})


def _few_levels(table: Table, names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    return {name: table[name].levels[:_MOST_WORDS] for name in names}


def _tallies(
    table: Table, scope: Scope, names: Sequence[str], label: str
) -> tuple[Counts, Counter[str] | None]:
    table = scope.view(table)
    return histograms(table, names), class_rows(table[label]) if label else None


def _agrees_on_columns(job: Job) -> bool:
    is_private_training = isinstance(job, PrivateJob) and job.action == "train"
    return compares_values(job) or is_private_training or isinstance(job, StatisticsJob)


def _pools_tallies(job: Job) -> bool:
    return isinstance(job, RowsJob) and not isinstance(job, LocalForestJob)


def coordinate_settling(job: Job, sites: CoordinatorChannel) -> None:
    if _is_batched(job):
        sites.conclusion(Compared)
    elif _pools_tallies(job):
        sites.carry_hidden_total()


def settle(
    admitted: Admission, inspected: Inspected, coordinator: SiteChannel
) -> dict[str, ColumnProfile]:
    """The sites' side of `coordinate_settling`: what the model is to store, by folded name.

    Tallies hold small counts, so they are added only for a job that has met every rule.
    """
    job, (kinds, _, read, brought) = admitted.job, inspected
    found: dict[str, ColumnProfile | None] = {}
    if isinstance(job, PrivateJob):
        for name, kind in kinds.items():
            domain = job.privacy.schema[name]
            listed = ReadOptions(decimal=domain.decimal, day_first=domain.day_first)
            found[name] = as_declared(None, kind, read.over(listed))
        return {name: stored for name, stored in found.items() if stored}
    if not _pools_tallies(job):
        return {}
    form, ours = _pooled_part(inspected)
    coordinator.flush()
    (totals,) = brought or coordinator.hidden_total((form, ours))
    if _is_batched(job):
        coordinator.conclude(Compared())
    require((totals >= ours).all(), "the sites' sums do not add up")
    for (name, kind), total in zip(kinds.items(), totals, strict=True):
        measured = profile_of(total, kind, coordinator.floor.rows)
        found[name] = as_declared(measured, kind, read)
    return mark_replaced({n: u for n, u in found.items() if u}, admitted.table)


def with_usual(result: Any, settled: Mapping[str, ColumnProfile]) -> Any:
    """A job's result, with the column profiles added if it is a model."""
    if settled and isinstance(result, AnyModel):
        return with_features(result, with_profiles(result.features, settled))
    return result
