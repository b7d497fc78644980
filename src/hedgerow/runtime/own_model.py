"""The label holder's own model, for the ids that a partner lacks.

It is trained at the end of a vertical job, with the job's settings, on the label holder's columns
and all its rows. It takes no message, and stays in the label holder's part.
"""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from hedgerow.data.encoding import look_up
from hedgerow.data.roles import Roles, without
from hedgerow.data.table import Column, Table, format_value, is_named
from hedgerow.errors import HedgerowError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.job import Vault
from hedgerow.models.fitted import AnyModel
from hedgerow.models.pipeline import ClassicalModel
from hedgerow.models.settings import BoostingSettings
from hedgerow.models.target import Target
from hedgerow.models.vertical.label_led import LabelLedOutline, LabelLedPart
from hedgerow.models.vertical.linear import LinearPart, LinearStructure
from hedgerow.models.vertical.sealed import EnsembleStructure, Part, part_name
from hedgerow.protocols.vertical.job import VerticalJob, own_part

log = logging.getLogger(__name__)
_PARTS: dict[type, Any] = {
    EnsembleStructure: Part,
    LabelLedOutline: LabelLedPart,
    LinearStructure: LinearPart,
}


def with_own_model(serve: Callable[..., Any]) -> Callable[..., Any]:
    """A protocol's `serve`, after which the label holder adds its own model to its part."""

    def serve_and_fit(job: VerticalJob, table: Table, channel: SiteChannel, vault: Vault) -> Any:
        outline = serve(job, table, channel, vault)
        if outline.label_site != channel.name:
            return outline
        part: Any = own_part(vault, outline.name, _PARTS[type(outline)])
        try:
            vault.put(part_name(outline.name), replace(part, own=fit_own_model(job, table, part)))
        except HedgerowError as error:  # the joint model is sound, and has been paid for
            log.warning("The model on this site's own columns was not trained. %s", error)
            channel.notes.append(
                f"Site {part.site!r} could not train on its own columns, so ids that another site "
                "lacks will get no score. Its log says why."
            )
        return outline

    return serve_and_fit


def fit_own_model(job: VerticalJob, table: Table, part: Any) -> AnyModel:
    target, features, settings = part.label.target, part.features, job.settings
    names = [feature.name for feature in features]
    table = table.take(np.flatnonzero(_has_label(table, target)))
    texts = tuple(feature.name for feature in features if feature.kind == "text")
    roles = replace(job.roles, drop=(), categorical=texts, test=UNSET)  # its rows are gone already
    table = table.without(*without(table.names, [*names, *roles.special]))
    if target.classes:
        table = table.with_declared_levels({target.name: tuple(map(format_value, target.classes))})
    if isinstance(settings, BoostingSettings):
        signs = {job.column(name): sign for name, sign in settings.monotonic_cst.items()}
        own = {name: sign for name, sign in signs.items() if is_named(name, names)}
        settings = replace(settings, monotonic_cst=own)
    if names:
        return _trained(table, roles, settings, target)

    # With no columns, there is only the base rate: that of trees on a constant.
    table = table.with_column("(constant)", Column("number", np.zeros(table.n_rows)))
    if not isinstance(part, LinearPart):
        return replace(_trained(table, roles, settings, target), features=())
    stump = BoostingSettings(n_estimators=1, class_weight=settings.class_weight or None)
    trees = _trained(table, roles, stump, target)
    head = replace(part.head, intercepts=(trees.base[0] + trees.offset,), inference=None)
    return ClassicalModel(target=target, design=part.design, settings=settings, head=head)


def _trained(table: Table, roles: Roles, settings: Any, target: Target) -> Any:
    from hedgerow.runtime.registry import methods_for  # both import this module
    from hedgerow.runtime.simulation import Simulation

    kind: Any = methods_for(settings.model, "horizontal")["joint"].job
    run = Simulation({"local": table}).run(kind(roles=roles, settings=settings, task=target.task))
    return replace(run.result, record=None)


def _has_label(table: Table, target: Target) -> Any:
    """Beyond the common rows, a label may be blank, or of a class that the joint model lacks."""
    column = table[target.name]
    if not target.classes:
        return ~column.missing()
    return ~np.isnan(look_up(column, list(map(format_value, target.classes)), np.nan))
