"""Balance under propensity weights, in Python."""

from collections.abc import Sequence
from typing import Any

from hedgerow.errors import SettingError
from hedgerow.runtime.analyses import weighting_of
from hedgerow.runtime.api import as_names
from hedgerow.runtime.coordinator import Federation
from hedgerow.runtime.jobs import on_subset
from hedgerow.runtime.simulation import Simulation
from hedgerow.statistics.balance import Balance, BalanceJob


def balance(
    sites: Any,
    propensity: Any,
    *,
    estimand: str = "ate",
    columns: str | Sequence[str] = (),
    subset: str | None = None,
) -> Balance:
    """How alike the treated and the controls are, before and after propensity weighting.

    Parameters
    ----------
    sites : Federation or table
        Sites with the same columns, from `simulate` or `listen`; or one table.
    propensity : estimator or path
        A fitted classifier whose label is the treatment. Its positive class is the treated.
    estimand : {"ate", "att", "overlap"}, default "ate"
        Weights for the effect in everyone, in the treated, or where the arms overlap.
    columns : str or sequence of str
        Columns to compare, besides the model's features.
    subset : str, optional
        Use only the rows of this subset of the sites' study.

    Returns
    -------
    Balance
        Standardised differences, effective sample sizes and the overlap of the propensities.

    Examples
    --------
    >>> model = hr.LogisticRegression(formula="treated ~ age").fit(sites)
    >>> table = hr.balance(sites, model).to_frame()
    >>> bool(table["difference_after"].abs().max() < 0.1)
    True
    """
    federation = sites if isinstance(sites, Federation) else Simulation({"local": sites})
    if federation.id_columns:
        raise SettingError("Propensity weights are for sites that have the same columns.")
    job = BalanceJob(weighting=weighting_of(propensity, estimand), columns=as_names(columns))
    result: Balance = federation.run(on_subset(job, subset)).result
    return result
