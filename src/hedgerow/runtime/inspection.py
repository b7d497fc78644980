"""A site's look at its own values before a job: against its study, against the job's model, and in
horizontal training against a hidden total of all the sites' tallies."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hedgerow.data import usual
from hedgerow.data.encoding import Feature, Usual
from hedgerow.data.roles import without
from hedgerow.data.schema import Domain
from hedgerow.data.table import Kind, Table, fold
from hedgerow.data.usual import Counts, Finding
from hedgerow.disclosure.scope import Scope
from hedgerow.errors import DataError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Job
from hedgerow.federation.messages import require
from hedgerow.federation.secure_sum import Integers
from hedgerow.horizontal.agreeing import columns
from hedgerow.horizontal.forest.local import LocalForestJob
from hedgerow.horizontal.job import RowsJob
from hedgerow.models.fitted import AnyModel, with_features
from hedgerow.runtime.admission import Admission, carried_features
from hedgerow.runtime.cluster.table import each_shard
from hedgerow.vertical.job import VerticalJob

log = logging.getLogger(__name__)
_MOST_CLASSES = 20  # a label with more numbers than this holds amounts


def inspect_alone(admitted: Admission, floor: int) -> None:
    """On the whole table, so that no choice of ids can aim the answer at one person."""
    job, scope, enough = admitted.job, admitted.scope, max(floor, usual.ENOUGH)
    # A fold may be a whole site, which is rightly unlike the rest.
    features = () if getattr(job, "test_fold", None) else carried_features(job)
    most_blanks = 0.25 if admitted.demands.hides_columns else 0.0
    roles = [name for _, name in admitted.named]  # in which one unlisted value is refused
    domains = {n: its for n, its in scope.listed.items() if its.range or without([n], roles)}
    checks = {} if scope.is_private else domains, features, enough, most_blanks
    first, *rest = each_shard(admitted.whole, _findings, scope, *checks)
    shared = [{(its.column, its.problem) for its in found} for found in rest]
    findings = (f for f in first if all((f.column, f.problem) in its for its in shared))
    _report(admitted, findings, floor)
    if isinstance(job, VerticalJob):
        names = without(admitted.demands.columns, roles)
        own = usual.own_usual(scope.view(admitted.whole), names, floor)
        admitted.whole = admitted.whole.knowing(usual=own)


def _findings(
    table: Table,
    scope: Scope,
    domains: Mapping[str, Domain],
    features: Sequence[Feature],
    enough: int,
    most_blanks: float,
) -> list[Finding]:
    found = [*usual.against_study(domains, scope.rows(table), enough)] if domains else []
    if features:
        found += usual.against_model(features, scope.view(table), enough, most_blanks)
    return found


def _report(admitted: Admission, findings: Iterable[Finding], floor: int) -> None:
    site, demands = admitted.site, admitted.demands
    refusals, doubts = usual.sorted_out(findings, admitted.study.unchecked)
    is_private = demands.is_private or demands.local_epsilons is not None
    if is_private or demands.action == "stats":  # statistics are how one finds out what is wrong
        refusals, doubts = [], refusals + doubts
    if refusals and demands.hides_columns:
        raise DataError(
            "One of its columns is mostly unknown, blank or out of range. Its log has which.",
            private=str(usual.refusal(refusals)),
        )
    if refusals:
        raise usual.refusal(refusals)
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


def coordinate(job: Job, sites: CoordinatorChannel) -> None:
    if _compares(job):
        sites.broadcast(columns.Columns(columns.shared_kinds(sites.gather(columns.Columns))))
        sites.carry_hidden_total()


def inspect_jointly(admitted: Admission, coordinator: SiteChannel) -> dict[str, Usual]:
    """The sites' side of `coordinate`. Returns what the model is to store, by folded name."""
    job, table, floor = admitted.job, admitted.table, coordinator.floor.rows
    if not _compares(job):
        return {}
    assert isinstance(job, RowsJob)
    label = fold(job.roles.label)
    own = [*job.roles.features(table.names), *([label] if label in table else [])]
    own_kinds: dict[str, Kind] = {fold(name): table[name].kind for name in own}
    coordinator.send(columns.Columns(own_kinds))
    kinds = coordinator.receive(columns.Columns).kinds
    require(kinds.keys() <= own_kinds.keys(), "a column to compare is not the job's")
    ours = np.sum(each_shard(admitted.whole, _tallies, admitted.scope, list(kinds), label), axis=0)
    if label in kinds:
        usual.mark_label(ours[list(kinds).index(label)])
    (totals,) = coordinator.hidden_total((Integers(ours.shape, 32), ours))
    require((totals >= ours).all(), "the sites' sums do not add up")

    findings: list[Finding] = []
    settled, n_sites = {}, len(coordinator.names)
    written = {fold(name): name for name in table.names}
    for (name, kind), tally, total in zip(kinds.items(), ours, totals, strict=True):
        found: Iterable[Finding]
        if name != label:
            found = usual.against_others(written[name], kind, tally, total, floor, n_sites)
            if its := usual.usual_of(total, kind, floor):
                settled[name] = its
        elif job.task in (None, "classification", "binary"):
            found = usual.label_against_others(
                written[name], table[name], tally, total, floor, n_sites
            )
        else:
            continue
        is_declared = admitted.study.domain(name) is not None  # and has been held against that
        findings += (its._replace(refuses=its.refuses and not is_declared) for its in found)
    _report(admitted, findings, floor)
    # A local forest must be the same after a site has left as if it had never joined.
    return {} if isinstance(job, LocalForestJob) else usual.marking_replaced(settled, table)


def _compares(job: Job) -> bool:
    return isinstance(job, RowsJob) and getattr(job, "has_all_members", True)


def _tallies(table: Table, scope: Scope, names: Sequence[str], label: str) -> Counts:
    table = scope.view(table)
    if label in names and table[label].kind != "text":
        values = table[label].values
        if len(np.unique(values[:1000])) > _MOST_CLASSES:
            return usual.tallies(table, names)
    return usual.tallies(table, names, coded=[label])


def with_usual(result: Any, settled: Mapping[str, Usual]) -> Any:
    """A job's result, with what training settled if it is a model."""
    if settled and isinstance(result, AnyModel):
        return with_features(result, usual.with_usual(result.features, settled))
    return result
