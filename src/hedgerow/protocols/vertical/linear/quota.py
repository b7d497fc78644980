"""A site's limits over all its vertical regressions, against differencing attacks.

Parameters. Each coefficient gives its site one equation on the other sites' rows, and the same
column under the same weights gives the same one again. So a site counts the others' distinct
columns, by tokens that show it only whether it has met them before.

Weightings. Two fits that weigh the rows differently differ by equations on the rows between them,
among which a category may have one member. Validation flags, weights, class weights and, under a
link, offsets all weigh rows. Under a link the equations also depend on the penalty.

Columns. Two jobs that each keep one of two nearly equal columns single out the rows where they
differ, as one job with both would. So a job's columns are checked with the earlier ones it drops.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import ClassVar

import numpy as np

from hedgerow.data.fingerprint import mix_each
from hedgerow.data.roles import without
from hedgerow.data.table import Table, fold
from hedgerow.errors import DataError, PolicyError
from hedgerow.federation.job import Vault
from hedgerow.federation.messages import expect
from hedgerow.models.design import Design, Floats, levels_of
from hedgerow.models.vertical.common import VerticalFile
from hedgerow.mpc.engine import Engine
from hedgerow.protocols.vertical.linear.job import Plan, VerticalLinearJob
from hedgerow.protocols.vertical.linear.labels import Labels

_USED_COLUMNS = "regression-columns.json"
_ONE_WEIGHTING = (
    "training rows",
    "A label holder's vertical regressions must weigh the rows alike, or their difference would "
    "show single rows. They need the same weight, validation and test columns and, under a link, "
    "the same offset, and one with class weights must be the only one. Do as the earlier job did. "
    "A validation share, unlike a column, may be given or left out",
)
_TWO_PENALTIES = (
    "penalties",
    "Vertical logistic or Poisson regressions on one label may have two penalties, of which none "
    "is one, or together they would show each site the others' columns. Use an earlier job's",
)


def count_columns(
    engine: Engine,
    plan: Plan,
    table: Table,
    design: Design,
    labels: Labels | None,
    vault: Vault,
) -> object:
    """Returns all the sites' tokens. The coordinator must carry one `exchange`."""
    own = [_token(table, labels.row_weights)] if labels else []  # in place of the intercept
    for feature, level in design.columns:
        values = (
            feature.encode(table[feature.name])
            if level is None
            else levels_of(feature, table) == level
        )
        own.append(_token(table, values.astype(float)))
    heard = engine.exchange(np.array(own, np.uint64))
    theirs = {
        site: expect(tokens, np.uint64, plan.n_terms[site]).tolist()
        for site, (tokens,) in heard.items()
    }
    weighting = own[0] if labels else theirs[plan.label_holder].pop(0)
    for site, tokens in theirs.items():
        model = f"vertical regression with {engine.names[site]}"
        for token in tokens:
            vault.releases.count_parameters(model, (model, weighting, token), 1, table.n_rows)
    return own, sorted(theirs.items())


@contextmanager
def limit_variants(
    job: VerticalLinearJob, plan: Plan, holder: str, tokens: object, n_rows: int, vault: Vault
) -> Iterator[None]:
    """Around a fit, at every site. More variants would tell a site the number of positives, or of
    another site's category, in each combination of its own categories."""
    limits: list[tuple[tuple[str, str], str, int, object]] = []
    if tokens:
        limits.append((_ONE_WEIGHTING, holder, 1, _weighting(job, plan, tokens)))  # on any label
    if tokens and plan.task != "regression":
        penalty = (job.ridge, job.settings.penalty_per_row) if job.ridge else None
        limits.append((_TWO_PENALTIES, fold(job.roles.label), 2, penalty))
    counts = []
    for (name, rule), whose, most, variant in limits:
        model = f"{name} of {whose}"
        if -vault.releases.parameters_left(model, (model, variant), 0) >= most:  # the others
            raise PolicyError(
                f"Its policy refuses the job. {rule}; min_rows_per_parameter = 0 would permit it."
            )
        counts.append((model, (model, variant)))
    yield  # a fit that is refused releases no coefficient
    for model, identity in counts:
        vault.releases.count_parameters(model, identity, 1, n_rows)


def _weighting(job: VerticalLinearJob, plan: Plan, tokens: object) -> object:
    """With class weights, a row's label counts by a function of its score, so any other fit weighs
    the labels differently."""
    if job.settings.class_weight:
        return job, tokens
    offset = job.has_offset_column(plan.task) and job.roles.offset
    roles = [job.roles.validation, job.roles.weight, offset, *filter(None, [job.roles.test])]
    return [fold(str(role or "")) for role in roles]


def _token(table: Table, values: Floats) -> int:
    """Under the site's secret units, and whatever the order of the rows."""
    return int(mix_each(mix_each(table.units ^ values.view(np.uint64)) + table.units).sum())


class UsedColumns(VerticalFile, frozen=True, kw_only=True):
    FORMAT: ClassVar[str] = "regression columns"

    designs: dict[str, Design]  # of each feature alone, as it was last encoded


def dropped_columns(vault: Vault, table: Table, names: list[str]) -> Floats:
    """The (rows, columns) that earlier jobs used, and that are not among `names`."""
    designs = _designs(vault)
    matrices = [np.empty((table.n_rows, 0))]
    for name in without(list(designs), names):
        with suppress(DataError):  # the table has lost the column, or it holds something else
            matrices.append(designs[name].matrix(table))
    return np.hstack(matrices)


def remember_columns(vault: Vault, design: Design) -> None:
    designs = _designs(vault) | {
        feature.name: Design((feature,), (term,)) for feature, term in design.scaled + design.coded
    }
    vault.put(_USED_COLUMNS, UsedColumns(designs=designs))


def _designs(vault: Vault) -> dict[str, Design]:
    used = vault.get(_USED_COLUMNS, UsedColumns)
    return used.designs if used else {}
