"""Training a vertical regression with no third party. The coordinator only relays.

The steps are numbered as in `protocol`, whose work at a site they share. The label holder runs
Newton's method, in a new secret basis at every step. The two sites are semi-honest.
"""

import dataclasses
import secrets
from collections.abc import Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from hedgerow.data.table import Table
from hedgerow.errors import DataError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Demands, Hooks, Vault
from hedgerow.federation.messages import Message, require
from hedgerow.models.blas import one_blas_thread
from hedgerow.models.design import Floats
from hedgerow.models.glm.newton import SeparationError
from hedgerow.models.model import Record
from hedgerow.models.settings import Positive
from hedgerow.models.vertical.label_led import TwoParty
from hedgerow.models.vertical.linear import LinearStructure, LinearSummary, LinearTask
from hedgerow.mpc.two_party import TwoPartyEngine
from hedgerow.protocols.vertical.alignment import accept_roles, assign_roles
from hedgerow.protocols.vertical.label_led.link import Link, relay
from hedgerow.protocols.vertical.label_led.matching import intersect
from hedgerow.protocols.vertical.linear import quota
from hedgerow.protocols.vertical.linear import two_party_circuits as circuits
from hedgerow.protocols.vertical.linear.job import (
    Conclude,
    Counts,
    Plan,
    Separation,
    Sizes,
    VerticalLinearJob,
    check_size,
)
from hedgerow.protocols.vertical.linear.labels import Labels
from hedgerow.protocols.vertical.linear.protocol import ALL_ROWS, OwnSide, four_digits, make_plan
from hedgerow.protocols.vertical.linear.two_party_circuits import SharedFit
from hedgerow.protocols.vertical.two_party.protocol import require_two_sites

MAX_ROWS = 4_000_000  # beyond it, a product of two columns' values may not fit a word
MAX_WIDTH = 128  # at a site, after encoding. Each pair of its columns costs a hint of 53 KB.
MAX_CELLS = 100_000_000


class TwoPartyLinearJob(VerticalLinearJob, kw_only=True):
    protocol: TwoParty

    def demands(self, columns: Sequence[str]) -> Demands:
        return dataclasses.replace(super().demands(columns), strategy=self.protocol.name)


class Task(Message):
    """What the partner learns of the label."""

    task: LinearTask
    unit: Positive  # of a score


class Trained(Message):
    summary: LinearSummary


def coordinate(job: TwoPartyLinearJob, sites: CoordinatorChannel, hooks: Hooks) -> LinearSummary:
    """Nothing is saved to resume from: an interrupted fit takes its few steps again."""
    require_two_sites(sites.names)
    holder = sites.names[assign_roles(job, sites).label_holder]
    return relay(sites, holder, hooks, Trained).summary


@one_blas_thread()
def serve(
    job: TwoPartyLinearJob, table: Table, coordinator: SiteChannel, vault: Vault
) -> LinearStructure:
    require_two_sites(coordinator.names)
    floor = coordinator.floor
    floor.refuse_higher(job.settings.min_samples_leaf)
    # 1.
    roles = accept_roles(job, table, coordinator)
    link = Link(coordinator, coordinator.names[roles.label_holder])
    rows, overlap = intersect(link, job.ids(table, coordinator.name), floor)
    _check_size(len(rows), [0])
    own = OwnSide(job, roles, table.take(rows), coordinator, vault)
    engine = link.engine()
    engine.names = [link.holder, *link.partners]
    # 2.
    own.encode(partial(_group_weights, engine, own.labels), has_dealer=False)
    plan, sizes = _agree_on_plan(engine, own)
    own.check_rows(plan)
    # 3.
    tokens = None
    if floor.protects_rows:
        if own.job.hides_rows and plan.widths[1]:
            circuits.check_leverages(engine, plan.widths[1], own.basis.columns, own.labels)
        tokens = own.count_columns(engine, plan)
    # 4.
    with quota.limit_variants(own.job, plan, link.holder, tokens, len(rows), vault):
        fit, separation = _fit(engine, link, own.job, plan, own, own.labels)
    end = engine.publish(Conclude, partial(_conclude, fit, plan, separation, own.labels))
    require(
        (end.is_collinear, end.separation) == (fit.is_collinear, separation)
        and not (end.has_errors and fit.is_penalised),
        "the end does not fit the steps",
    )
    own.require_new(end)
    # 5.
    validated = fit if job is own.job else _fit(engine, link, job, plan, own, own.split)[0]
    loss = None if job.roles.validation is None else validated.validation_loss()
    # 6.
    errors = np.empty(0)
    if end.has_errors:
        errors = fit.standard_errors(own.terms, own.basis.in_own_units[0]) * plan.unit
    point = fit.coefficients() * plan.unit
    if own.labels:
        point[0] += own.labels.stats.start

    def outline(n_own: int) -> LinearStructure:
        counts = {coordinator.name: n_own}
        counts[engine.names[1 - engine.number]] = engine.swap(Counts([n_own]), Counts).counts[0]
        names = coordinator.names
        structure = plan.outline(own.job, names, end.name, [counts[name] for name in names])
        return replace(structure, label_holder=roles.label_holder, protocol=job.protocol)

    structure = own.store(plan, end, point, errors[: len(own.terms)], outline)
    if own.labels and own.split and overlap:
        record = Record(own.labels.stats.subsets[0].rows, 0, [], {})
        if loss is not None:
            n_held_back = own.split.stats.subsets[1].rows
            record = Record(record.rows, n_held_back, [loss], {"rows": n_held_back, "loss": loss})
        coordinator.notes += [ALL_ROWS] * (job is not own.job)
        notes = (note for name in coordinator.names for note in sizes[name].notes(name))
        summary = LinearSummary(
            outline=structure,
            record=record,
            ids=overlap.ids,
            steps=fit.n_steps,
            notes=(*end.notes, *notes),
            intercept_error=four_digits(errors[-1] * plan.origin_unit) if len(errors) else None,
        )
        link.progress(fit.n_steps, fit.n_steps)
        coordinator.send(Trained(summary))
    return structure


def _check_size(n_rows: int, widths: list[int]) -> None:
    check_size(n_rows, 0)
    if n_rows > MAX_ROWS or max(widths) > MAX_WIDTH or n_rows * sum(widths) > MAX_CELLS:
        raise DataError(
            f"Two-party regression takes {MAX_ROWS:,} rows, {MAX_WIDTH} columns at a site, with "
            f"one for each category, and {MAX_CELLS:,} cells. Drop columns, first those with many "
            "categories, or use the protocol 'sealed', with a third party as the coordinator."
        )


def _group_weights(
    engine: TwoPartyEngine, labels: Labels | None, groups: NDArray[np.bool_]
) -> Floats:
    """The label holder needs no help with its own groups."""
    if not labels:
        return circuits.group_weights(engine, groups, np.zeros(groups.shape[1]))
    weights = labels.floor_weights(engine.channel.floor)
    circuits.group_weights(engine, groups[:0], weights)
    return np.asarray(groups @ np.column_stack([weights, weights**2]))


def _agree_on_plan(engine: TwoPartyEngine, own: OwnSide) -> tuple[Plan, dict[str, Sizes]]:
    """The plan numbers the sites as the engine does, with the label holder first."""
    sizes = [own.sizes, engine.swap(own.sizes, Sizes)][:: 1 - 2 * engine.number]
    require(all(s.width <= s.n_terms for s in sizes) and sizes[0].width, "a site's sizes are wrong")
    _check_size(own.table.n_rows, [site.n_terms for site in sizes])

    def task() -> Task:
        assert own.labels
        return Task(own.labels.stats.task, own.labels.stats.score_unit)

    label = engine.publish(Task, task)
    plan = make_plan(0, sizes, label.task, label.unit, own.job.minimum(engine.channel.floor))
    return plan, dict(zip(engine.names, sizes, strict=True))


def _fit(
    engine: TwoPartyEngine,
    link: Link,
    job: VerticalLinearJob,
    plan: Plan,
    own: OwnSide,
    labels: Labels | None,
) -> tuple[SharedFit, Separation | None]:
    def under(strength: float) -> SharedFit:
        columns, penalty = own.basis.columns, own.basis.penalty
        return SharedFit(engine, job, plan, columns, penalty, labels, strength, link.progress)

    try:
        fit = under(job.strength(labels.stats) if labels else 0)
    except SeparationError:
        if not job.settings.may_choose_penalty:
            raise
        return under(1), "ridge"
    require(fit.is_penalised == bool(job.ridge), "the penalty is not the job's")
    return fit, "cut short" if fit.is_cut_short else None


def _conclude(
    fit: SharedFit, plan: Plan, separation: Separation | None, labels: Labels | None
) -> Conclude:
    assert labels
    degrees, is_clustered = fit.degrees_of_freedom, labels.stats.is_clustered
    has_errors = not fit.is_penalised and (plan.task != "regression" or degrees is not None)
    name, has_errors = secrets.token_hex(8), has_errors and not is_clustered
    return Conclude(name, fit.is_collinear, separation, has_errors, degrees, is_clustered)
