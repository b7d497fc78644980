"""The limit on parameters over all jobs.

Each coefficient gives its site one equation on the other sites' rows, and the same column under the
same weights gives the same one again. So a site counts the others' distinct columns, by tokens that
show it only whether it has met them before.

Two fits on different training rows differ by equations on the rows between them, among which a
category may have one member. Under a link the equations also depend on the penalty. With class
weights, those on the labels depend on all the fit's scores, so any two fits give different ones.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from hedgerow.data.fingerprint import mix_each
from hedgerow.data.table import Table, fold
from hedgerow.errors import PolicyError
from hedgerow.federation.job import Vault
from hedgerow.federation.messages import expect
from hedgerow.models.classical.design import Design, levels_of
from hedgerow.models.classical.matrix import Floats
from hedgerow.vertical.linear.job import VerticalLinearJob
from hedgerow.vertical.linear.labels import Labels
from hedgerow.vertical.linear.messages import Plan
from hedgerow.vertical.shares import Shareholder

_ONE_TRAINING_SET = (
    "training rows",
    "A label holder's vertical regressions must have the same weight and validation columns, or "
    "their difference would show single rows. Do as the earlier job did. A validation share, "
    "unlike a column, may be given or left out",
)
_ONE_WEIGHTING = (
    "class weights",
    "A vertical regression with class weights must be the only one on its label, or together they "
    "would show a partner the labels. Do as the earlier job did, and move the threshold instead",
)
_TWO_PENALTIES = (
    "penalties",
    "Vertical logistic or Poisson regressions on one label may have two penalties, of which none "
    "is one, or together they would show each site the others' columns. Use an earlier job's",
)


def count_columns(
    job: VerticalLinearJob,
    party: Shareholder,
    plan: Plan,
    table: Table,
    design: Design,
    labels: Labels | None,
    vault: Vault,
) -> object:
    """Returns all the sites' tokens. The coordinator must `forward`."""
    own = [_token(table, labels.row_weights)] if labels else []  # in place of the intercept
    for feature, level in design.columns:
        values = (
            feature.encode(table[feature.name])
            if level is None
            else levels_of(feature, table) == level
        )
        own.append(_token(table, values.astype(float)))
    heard = party.announce(np.array(own, np.uint64))
    theirs = {
        site: expect(tokens, np.uint64, plan.n_terms[site]).tolist()
        for site, (tokens,) in heard.items()
    }
    weighting = own[0] if labels else theirs[plan.label_holder].pop(0)
    for site, tokens in theirs.items():
        model = f"vertical regression with {party.names[site]}"
        for token in tokens:
            vault.releases.count_parameters(model, (model, weighting, token), 1, table.n_rows)
    return own, sorted(theirs.items())


@contextmanager
def few_variants(
    job: VerticalLinearJob, plan: Plan, holder: str, tokens: object, n_rows: int, vault: Vault
) -> Iterator[None]:
    """Around a fit, at every site. More variants would tell a site the number of positives, or of
    another site's category, in each combination of its own categories."""
    limits: list[tuple[tuple[str, str], str, int, object]] = []
    label = fold(job.roles.label)
    if tokens:
        columns = [fold(str(its or "")) for its in (job.roles.validation, job.roles.weight)]
        limits.append((_ONE_TRAINING_SET, holder, 1, columns))  # whatever the label
    if tokens and plan.task == "binary":
        weighting = (job, tokens) if job.settings.class_weight else None
        limits.append((_ONE_WEIGHTING, label, 1, weighting))
    if tokens and plan.task != "regression":
        penalty = (job.ridge, job.settings.penalty_per_row) if job.ridge else None
        limits.append((_TWO_PENALTIES, label, 2, penalty))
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


def _token(table: Table, values: Floats) -> int:
    """Under the site's secret units, and whatever the order of the rows."""
    return int(mix_each(mix_each(table.units ^ values.view(np.uint64)) + table.units).sum())
