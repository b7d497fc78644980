"""A regression on complete cases, on imputed tables, or under propensity weights.

The sites choose and weight their rows, and then run the ordinary regression on them. With
imputation they agree on one design, fit every imputed table, and release only the pooled result.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from hedgerow.data.roles import without
from hedgerow.data.table import Column, Table
from hedgerow.disclosure.basis import assist, conclude
from hedgerow.errors import DataError, SettingError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Demands, Hooks, Vault
from hedgerow.federation.messages import Message
from hedgerow.models.blas import one_blas_thread
from hedgerow.models.glm.cases import Blanks, Cases, Imputed
from hedgerow.models.glm.rubin import pool
from hedgerow.models.pipeline import ClassicalModel
from hedgerow.protocols.horizontal import imputation, regression
from hedgerow.protocols.horizontal.blanks import Standing, complete_cases
from hedgerow.protocols.horizontal.imputed_tables import Imputer, plain_job
from hedgerow.protocols.horizontal.job import restored
from hedgerow.protocols.horizontal.lockstep import coordinate_in_lockstep, serve_in_lockstep
from hedgerow.protocols.horizontal.parametric import Agreement, require_every_site
from hedgerow.protocols.horizontal.regression import Fitted, LinearJob, Progress
from hedgerow.protocols.horizontal.setup.columns import agree_on_columns, share_columns
from hedgerow.protocols.horizontal.setup.design import agree_on_design, share_design
from hedgerow.protocols.horizontal.weighting import WeightedJob, Weighting

_MOST_CELLS = 50_000_000  # of design matrices at one time, over all the sites
_MOST_ROUNDS = 100_000  # of one imputation's fit
_WEIGHT = "(propensity weight)"


class AnalysisJob(WeightedJob, LinearJob, kw_only=True):
    blanks: Blanks = "mean"
    imputations: Annotated[int, Meta(ge=2, le=200)] = 20
    auxiliary: tuple[str, ...] = ()  # columns for the imputation models alone
    weighting: Weighting | None = None
    standing: Standing = "near"  # each site sets it, as it admits the job

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.blanks == "impute" and (self.roles.validation or self.test_fold):
            raise SettingError(
                "Multiple imputation does not go with rows that are held back, whose blanks the "
                "model could not fill. To validate a model, use the mean or complete cases."
            )
        if self.auxiliary and self.blanks != "impute":
            raise SettingError("Auxiliary columns are for multiple imputation.")
        if without(self.auxiliary, [*self.roles.special, *self.roles.drop]) != [*self.auxiliary]:
            raise SettingError("An auxiliary column cannot be dropped, or have another role.")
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
        self.ordinary()  # which refuses what does not go with weights

    @property
    def named_features(self) -> Sequence[str]:
        return [*super().named_features, *self.auxiliary]

    def demands(self, columns: Sequence[str]) -> Demands:
        own = super().demands(columns)
        more = without(self.auxiliary, own.columns)
        return dataclasses.replace(own, columns=[*own.columns, *more])

    def complete_columns(self, columns: Sequence[str]) -> list[str]:
        """Those in which a blank excludes a row. An outcome is not imputed: that would add noise,
        and no information."""
        roles = [name for role, name in self.roles.named if role not in ("person", "validation")]
        features = without(LinearJob.demands(self, columns).columns, self.roles.special)
        own = {"mean": [], "impute": roles, "complete": roles + features}[self.blanks]
        return own + super().complete_columns(columns)

    def ordinary(self) -> LinearJob:
        """The regression on the rows that the sites have chosen and weighted."""
        fields = {name: getattr(self, name) for name in LinearJob.__struct_fields__}
        if self.weighting:
            fields["roles"] = replace(self.roles, weight=_WEIGHT)
        return LinearJob(**fields)


class Chosen(Message):
    cases: Cases


class TaskDone(Message):
    """One imputation is fitted. Only the sites learn its coefficients."""


@one_blas_thread()
def coordinate(job: AnalysisJob, sites: CoordinatorChannel, hooks: Hooks) -> ClassicalModel:
    ordinary = job.ordinary()
    if job.blanks == "impute":
        agree_on_columns(sites, job.roles.drop)
    cases = sites.conclusion(Chosen).cases
    if not cases.imputed:
        return replace(regression.coordinate(ordinary, sites, hooks), cases=cases)
    if restored(job, sites, hooks, Progress):  # the same draws are simply made again
        require_every_site(hooks, "A regression")
    hooks.save(Progress(agree_on_design(plain_job(ordinary), sites, hooks)))
    imputation.coordinate(sites)
    agreement = agree_on_design(ordinary, sites, hooks)
    for batch in _batches(job, agreement):
        hooks.progress(batch.start, job.imputations)
        follow = partial(assist, kind=TaskDone, max_rounds=_MOST_ROUNDS, on_round=lambda _: None)
        coordinate_in_lockstep(sites, [follow] * len(batch))
    hooks.progress(job.imputations, job.imputations)
    cases = sites.conclusion(Chosen).cases
    fitted = regression.follow(ordinary, sites, Hooks(), agreement)
    return replace(regression.model_of(ordinary, sites, agreement, fitted), cases=cases)


@one_blas_thread()
def serve(job: AnalysisJob, table: Table, coordinator: SiteChannel, vault: Vault) -> ClassicalModel:
    ordinary, imputes = job.ordinary(), job.blanks == "impute"
    used = job.used_part(table).with_columns({name: table[name] for name in job.auxiliary})
    kinds = share_columns(coordinator, used, job.roles.drop) if imputes else {}
    names = job.complete_columns(table.names)
    table, cases = complete_cases(table, names, job.blanks, job.standing, coordinator)
    if job.weighting:
        if _WEIGHT in table:
            raise DataError(f"A column is named {_WEIGHT!r}. Rename it.")
        weighted = job.weighting.weigh(table, coordinator)
        table = table.with_column(_WEIGHT, Column("number", weighted.weights))
        cases = replace(cases, weights=weighted.description)
    imputer = Imputer(ordinary, table, kinds, job.auxiliary, coordinator) if imputes else None
    if not (imputer and imputer.incomplete):
        coordinator.conclude(Chosen(cases))
        return replace(regression.serve(ordinary, table, coordinator, vault), cases=cases)

    imputed = Imputed(job.imputations, imputer.incomplete)
    coordinator.conclude(Chosen(replace(cases, imputed=imputed)))
    imputer.run(job.imputations)
    rows, agreement = share_design(ordinary, imputer.table(0), coordinator, vault)

    def fit(number: int, channel: SiteChannel) -> Fitted:
        own = dataclasses.replace(rows, table=imputer.table(number))
        fitted = regression.fit(ordinary, own, agreement, channel)
        conclude(channel, TaskDone())
        return fitted

    fits: list[Fitted] = []
    for batch in _batches(job, agreement):
        fits += serve_in_lockstep(coordinator, [partial(fit, number) for number in batch])
    assert agreement.target
    heads, notes = [fit.head for fit in fits], dict.fromkeys(n for fit in fits for n in fit.notes)
    head, imputed = pool(heads, agreement.design, agreement.target, job.settings, imputed)
    coordinator.conclude(Chosen(cases := replace(cases, imputed=imputed)))
    model = regression.release(ordinary, rows, agreement, coordinator, Fitted(head, (*notes,)))
    return replace(model, cases=cases)


def _batches(job: AnalysisJob, agreement: Agreement) -> list[range]:
    """The imputations that are fitted side by side, each with a design matrix in memory."""
    size = max(_MOST_CELLS // (agreement.census.rows * (1 + agreement.design.width)), 1)
    return [range(job.imputations)[at : at + size] for at in range(0, job.imputations, size)]
