"""The limit on parameters over all jobs.

Each coefficient gives its site one equation on the other sites' rows, and the same column under the
same weights gives the same one again. So a site counts the others' distinct columns, by tokens that
show it only whether it has met them before.

Under a link the equations also depend on the penalty. With class weights, those on the labels
depend on all the fit's scores, so that any two fits give different ones.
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
    penalty = job.ridge * (plan.task != "regression"), job.settings.penalty_per_row
    for site, tokens in theirs.items():
        model = f"vertical regression with {party.names[site]}"
        for token in tokens:
            identity = model, weighting, token, penalty if penalty[0] else None
            vault.releases.count_parameters(model, identity, 1, table.n_rows)
    return own, sorted(theirs.items())


@contextmanager
def one_weighting(
    job: VerticalLinearJob, labels: Labels | None, tokens: object, vault: Vault
) -> Iterator[None]:
    """Around a fit. A label has any fits without class weights, or a single one with them.

    More would tell a partner the number of positives in each combination of its categories.
    """
    if not (labels and labels.target.classes and tokens):
        yield
        return
    model = f"class weights of {fold(labels.target.name)}"
    identity = model, (job, tokens) if job.settings.class_weight else ()
    if vault.releases.parameters_left(model, identity, 0) < 0:  # another has been counted
        raise PolicyError(
            "Its policy refuses the job. A vertical regression with class weights must be the only "
            "one on its label, or together they would show a partner the labels. Do as the earlier "
            "job did, and move the threshold instead; min_rows_per_parameter = 0 would permit it."
        )
    yield  # a fit that is refused releases no coefficient
    vault.releases.count_parameters(model, identity, 1, len(labels.trains))


def _token(table: Table, values: Floats) -> int:
    """Under the site's secret units, and whatever the order of the rows."""
    return int(mix_each(mix_each(table.units ^ values.view(np.uint64)) + table.units).sum())
