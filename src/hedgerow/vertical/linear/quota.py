"""The limit on parameters over all jobs.

Each coefficient gives its site one equation on the other sites' rows, and the same column under the
same weights gives the same one again. So a site counts the others' distinct columns, by tokens that
show it only whether it has met them before.
"""

import numpy as np

from hedgerow.data.fingerprint import mix_each
from hedgerow.data.table import Table
from hedgerow.federation.job import Vault
from hedgerow.federation.messages import expect
from hedgerow.models.classical.design import Design, levels_of
from hedgerow.models.classical.matrix import Floats
from hedgerow.vertical.linear.labels import Labels
from hedgerow.vertical.linear.messages import Plan
from hedgerow.vertical.shares import Shareholder


def count_columns(
    party: Shareholder,
    plan: Plan,
    table: Table,
    design: Design,
    labels: Labels | None,
    vault: Vault,
) -> None:
    """The coordinator must `forward`."""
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


def _token(table: Table, values: Floats) -> int:
    """Under the site's secret units, and whatever the order of the rows."""
    return int(mix_each(mix_each(table.units ^ values.view(np.uint64)) + table.units).sum())
