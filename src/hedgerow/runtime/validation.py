"""One site at a time: leaving each out and pooling their figures, and reading one's own rows."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec.structs import replace

from hedgerow.data.checks import checked
from hedgerow.data.roles import Fold
from hedgerow.data.study import Study
from hedgerow.data.table import Table
from hedgerow.data.write import as_frame
from hedgerow.disclosure.scope import Scope
from hedgerow.errors import SettingError
from hedgerow.models.fitted import AnyModel
from hedgerow.models.meta_analysis import pool
from hedgerow.models.validation_tables import (
    POSITIVE,
    SHARES,
    Figure,
    Validation,
    columns_of,
)
from hedgerow.protocols.horizontal.evaluation import evaluation_job
from hedgerow.protocols.horizontal.job import RowsJob
from hedgerow.runtime.coordinator import Federation
from hedgerow.runtime.jobs import on_subset
from hedgerow.runtime.policy import Policy
from hedgerow.runtime.registry import TrainingJob
from hedgerow.runtime.sources import LoadedTable

_Scale = tuple[Callable[[Any], Any], Callable[[Any], Any], Callable[[Any], Any]]
_SCALES: dict[str, _Scale] = {  # a transform, its derivative and its inverse
    "logit": (
        lambda x: np.log(x / (1 - x)),
        lambda x: 1 / (x * (1 - x)),
        lambda x: 1 / (1 + np.exp(-x)),
    ),
    "log": (np.log, lambda x: 1 / x, np.exp),
    "identity": (lambda x: x, np.ones_like, lambda x: x),
}


class PooledFigure(msgspec.Struct, frozen=True):
    """A metric's mean over sites, as `meta_analysis.Pooled`. Only `tau` is on the `scale`."""

    metric: str
    sites: int
    scale: str
    estimate: float
    low: float
    high: float
    prediction_low: float | None
    prediction_high: float | None
    tau: float
    i_squared: float
    p_value: float


class SiteValidation(msgspec.Struct, frozen=True):
    """Each site's figures under a model that was trained on the others, and their pooled values.

    Attributes
    ----------
    sites : Validation
        Its groups are the sites.
    pooled : dict
        By metric: the `estimate`, its 95% interval from `low` to `high`, the interval for a new
        site from `prediction_low` to `prediction_high`, and `tau`, `i_squared` and `p_value`.
    notes : list of str
        Such as which sites have no figures.
    """

    sites: Validation
    pooled: dict[str, PooledFigure]
    notes: list[str]

    def columns(self, table: Literal["sites", "pooled"] = "sites") -> dict[str, list[Any]]:
        """One of the tables, for a data frame or a file.

        Parameters
        ----------
        table : {"sites", "pooled"}, default="sites"
        """
        if table == "pooled":
            return columns_of(PooledFigure, list(self.pooled.values()))
        if table != "sites":
            raise SettingError(f"There is no table {table!r}. Choose from sites, pooled.")
        return {"site" if k == "group" else k: v for k, v in self.sites.columns().items()}

    def to_frame(self, table: Literal["sites", "pooled"] = "sites") -> Any:
        """One of the tables, as a pandas frame.

        Parameters
        ----------
        table : {"sites", "pooled"}, default="sites"
        """
        return as_frame(self.columns(table))


def leave_site_out(
    sites: Federation, job: TrainingJob, progress: Callable[[int, int], None] | None = None
) -> SiteValidation:
    if not isinstance(job, RowsJob):
        raise SettingError("Leaving a site out is for sites with the same columns, and no epsilon.")
    if not job.roles.label or (n_sites := len(sites.names)) < 2:
        raise SettingError("Leaving a site out needs a label, and two sites or more.")
    figures, notes, withheld = [], [], []
    for index, name in enumerate(sites.names):
        fold = Fold(index, n_sites, by_site=True)
        trained = sites.run(replace(job, test_fold=fold))
        test = evaluation_job(trained.result, fold, job.roles.person, curves=False)
        tested = sites.run(on_subset(test, job.subset or None))
        figures += [replace(figure, group=name) for figure in tested.result.figures]
        notes += [*getattr(trained.result, "notes", ()), *trained.notes, *tested.notes]
        withheld += [name] * (not tested.result.figures)
        if progress:
            progress(index + 1, n_sites)
    if withheld:
        notes.append(
            f"There are no figures for {', '.join(map(repr, withheld))}. A site has none if it "
            "lacks the floor's rows of some outcome, or if the total less the other sites would "
            "then show so few."
        )
    pooled = {figure.metric: figure for figure in _pooled(figures)}
    return SiteValidation(Validation(figures), pooled, list(dict.fromkeys(notes)))


def _pooled(figures: list[Figure]) -> Iterator[PooledFigure]:
    for metric in dict.fromkeys(figure.metric for figure in figures):
        scale = "logit" if metric in SHARES else "log" if metric in POSITIVE else "identity"
        transform, derivative, inverse = _SCALES[scale]
        alike = [(f.estimate, f.standard_error or 0) for f in figures if f.metric == metric]
        estimates, errors = np.array(alike, float).T
        with np.errstate(all="ignore"):
            values, errors = transform(estimates), errors * derivative(estimates)
            is_usable = np.isfinite(values) & (errors > 0)
            if (n_sites := int(is_usable.sum())) < 2:
                continue
            found = pool(values[is_usable], errors[is_usable])
            ends: list[Any] = [None if x is None else float(inverse(x)) for x in found[:5]]
        yield PooledFigure(metric, n_sites, scale, *ends + list(found[5:]))


def own_rows(
    model: AnyModel, source: Any, study: Study | None, policy: Policy | None, subset: str | None
) -> Table:
    """A site's table as its jobs read it, for work that does not leave the site."""
    if subset is not None and not (study and subset in study.subsets):
        raise SettingError(f"The subset {subset!r} must be under [subsets] in a study.")
    read = LoadedTable(source, policy and replace(policy, randomise={}), None, study)
    read.trained, study = model.features, study or Study()
    table = read(model.text_columns)
    listed = {name: domain for name in table.names if (domain := study.domain(name))}
    table = Scope(subset=subset, listed=listed).view(table)
    return checked(model.features, table, study.names("unchecked"))
