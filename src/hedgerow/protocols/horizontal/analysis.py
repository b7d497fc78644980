"""A regression on complete cases, on imputed tables, or under propensity weights.

The sites choose and weight their rows, and then run the ordinary regression on them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import msgspec
from msgspec import Meta

from hedgerow.data.encoding import Feature
from hedgerow.data.roles import Named, without
from hedgerow.data.table import Column, Table
from hedgerow.errors import DataError, SettingError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Demands, Hooks, Vault
from hedgerow.federation.messages import Message
from hedgerow.models.glm.cases import Blanks, Cases
from hedgerow.models.pipeline import ClassicalModel
from hedgerow.protocols.horizontal import regression
from hedgerow.protocols.horizontal.blanks import Standing, complete_cases
from hedgerow.protocols.horizontal.regression import LinearJob
from hedgerow.protocols.horizontal.weighting import Weighting

_WEIGHT = "(propensity weight)"


class AnalysisJob(LinearJob, kw_only=True):
    blanks: Blanks = "mean"
    imputations: Annotated[int, Meta(ge=2, le=200)] = 20
    weighting: Weighting | None = None
    standing: Standing = "near"  # each site sets it, as it admits the job

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.weighting:
            return
        self.weighting.require_apart_from([self.roles.label, self.roles.event or ""])
        if self.roles.weight or self.settings.class_weight:
            raise SettingError(
                "Propensity weights do not go with a weight column or class weights."
            )
        if self.blanks == "impute":
            raise SettingError(
                "Propensity weights do not go with multiple imputation, which would need a "
                "propensity model for each imputation. Use complete cases."
            )

    @property
    def named(self) -> Named:
        weighting = self.weighting
        return [*super().named, *([("treatment", weighting.treatment.name)] if weighting else ())]

    @property
    def model_features(self) -> Sequence[Feature]:
        return self.weighting.features if self.weighting else ()

    def demands(self, columns: Sequence[str]) -> Demands:
        own = super().demands(columns)
        more = without(self.weighting.columns, own.columns) if self.weighting else []
        return replace(own, columns=[*own.columns, *more])

    def text_columns(self) -> Sequence[str]:
        more = self.weighting.model.text_columns if self.weighting else []
        return [*super().text_columns(), *more]

    def complete_columns(self, columns: Sequence[str]) -> list[str]:
        """Those in which a blank excludes a row. An outcome is not imputed: that would add noise,
        and no information."""
        roles = [name for role, name in self.roles.named if role not in ("person", "validation")]
        features = without(super().demands(columns).columns, self.roles.special)
        own = {"mean": [], "impute": roles, "complete": roles + features}[self.blanks]
        return own + (self.weighting.complete_columns if self.weighting else [])

    def ordinary(self) -> LinearJob:
        """The regression on the rows that the sites have chosen and weighted."""
        fields = {name: getattr(self, name) for name in LinearJob.__struct_fields__}
        if self.weighting:
            fields["roles"] = msgspec.structs.replace(self.roles, weight=_WEIGHT)
        return LinearJob(**fields)


class Chosen(Message):
    cases: Cases


def coordinate(job: AnalysisJob, sites: CoordinatorChannel, hooks: Hooks) -> ClassicalModel:
    cases = sites.conclusion(Chosen).cases
    model = regression.coordinate(job.ordinary(), sites, hooks)
    return msgspec.structs.replace(model, cases=cases)


def serve(job: AnalysisJob, table: Table, coordinator: SiteChannel, vault: Vault) -> ClassicalModel:
    names = job.complete_columns(table.names)
    table, cases = complete_cases(table, names, job.blanks, job.standing, coordinator)
    if job.weighting:
        if _WEIGHT in table:
            raise DataError(f"A column is named {_WEIGHT!r}. Rename it.")
        weighted = job.weighting.weigh(table, coordinator)
        table = table.with_column(_WEIGHT, Column("number", weighted.weights))
        cases = msgspec.structs.replace(cases, weights=weighted.description)
    coordinator.conclude(Chosen(cases))
    model = regression.serve(job.ordinary(), table, coordinator, vault)
    return msgspec.structs.replace(model, cases=cases)
