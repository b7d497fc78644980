"""Descriptive statistics in Python."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, overload

from msgspec import UNSET, UnsetType

from hedgerow.errors import SettingError, escaped
from hedgerow.models.settings import checked
from hedgerow.runtime.api import as_names
from hedgerow.runtime.coordinator import Federation
from hedgerow.runtime.jobs import on_subset, private_terms
from hedgerow.runtime.simulation import Simulation
from hedgerow.statistics.correlations import Correlations, Method, PairwiseCorrelations
from hedgerow.statistics.crosstab import CrossTable, CrossTabulation
from hedgerow.statistics.job import statistics_job
from hedgerow.statistics.statistic import Statistic
from hedgerow.statistics.summary import Summary
from hedgerow.statistics.table_one import GroupSummaries, TableOne


@overload
def stats(sites: Any, *, by: None = None, **options: Any) -> Summary: ...
@overload
def stats(sites: Any, *, by: str, **options: Any) -> TableOne: ...
def stats(  # type: ignore[misc]
    sites: Any,
    *,
    by: str | None = None,
    weight: str | None = None,
    columns: str | Sequence[str] = (),
    drop: str | Sequence[str] = (),
    categorical: str | Sequence[str] = (),
    subset: str | None = None,
    epsilon: float | None = None,
    schema: Any = None,
    delta: float | None = None,
    person: str | None = None,
    max_rows_per_person: int | None = None,
    site_epsilons: Mapping[str, float] | None = None,
    honest_sites: int | None = None,
) -> Summary | TableOne:
    """Summarise each column over all the sites: counts, missing shares, means and quantiles.

    Parameters
    ----------
    sites : Federation or table
        Sites with the same columns, from `simulate` or `listen`; or one table.
    by : str, optional
        A declared group. The result is then Table 1: each column in each group, with standardised
        differences. What disclosure control changes is given as a warning, and in its `notes`.
    weight : str, optional
        With `by`: a declared column of weights, for means, deviations and shares.
    columns : str or sequence of str
        With `by`: the only columns to show, in order.
    drop : str or sequence of str
        Columns to leave out.
    categorical : str or sequence of str
        Columns of codes, to be read as text.
    subset : str, optional
        Use only the rows of this subset of the sites' study.
    epsilon : float, optional
        Make the result differentially private, and charge it to each site's ledger.
    schema : path or mapping, optional
        With an epsilon: the columns' public ranges and categories. By default, the study's.
    delta : float, optional
        With an epsilon. By default, it follows from a noisy count of the rows.
    person : str, optional
        With an epsilon: the column that names the unit of privacy. By default, that is a row.
    max_rows_per_person : int, default 1
        The most that one person's rows weigh together.
    site_epsilons : mapping of str to float, optional
        Lower epsilons for some sites.
    honest_sites : int, optional
        How many sites' noise must suffice. By default, all but one.

    Returns
    -------
    Summary or TableOne
        The number of `rows`, and the figures of each of the `columns`; with `by`, those for each
        of the `groups`.

    Examples
    --------
    >>> summary = hr.stats(sites, drop="patient_id")
    >>> 18 <= summary.columns["age"].quantiles[0.5] <= 90
    True
    >>> list(hr.stats(sites, by="treated", columns=["age", "died"]).groups)
    ['false', 'true']
    """
    if by is None and (weight is not None or columns):
        raise SettingError("weight and columns apply only with by.")
    fields = {"by": by, "weight": weight, "columns": as_names(columns)}
    result: Summary | TableOne = compute(
        sites,
        UNSET if by is None else checked(GroupSummaries, fields),
        drop=drop,
        categorical=categorical,
        subset=subset,
        epsilon=epsilon,
        schema=schema,
        delta=delta,
        person=person,
        max_rows_per_person=max_rows_per_person,
        site_epsilons=site_epsilons,
        honest_sites=honest_sites,
    )
    _warn(result.notes if isinstance(result, TableOne) else ())
    return result


def crosstab(
    sites: Any,
    index: str,
    columns: str,
    *,
    categorical: str | Sequence[str] = (),
    subset: str | None = None,
    epsilon: float | None = None,
    schema: Any = None,
    delta: float | None = None,
    person: str | None = None,
    max_rows_per_person: int | None = None,
    site_epsilons: Mapping[str, float] | None = None,
    honest_sites: int | None = None,
) -> CrossTable:
    """Count the rows that have each pair of two columns' values, over all the sites.

    Small cells are suppressed, and under a policy or a study the rest have a little noise. Every
    such change is given as a warning, and in the result's `notes`.

    Parameters
    ----------
    sites : Federation or table
        Sites with the same columns, from `simulate` or `listen`; or one table.
    index, columns : str
        The columns whose values label the table's rows and its columns. They hold categories,
        flags, or numbers with few values.
    categorical : str or sequence of str
        Columns of codes, to be read as text.
    subset : str, optional
        Use only the rows of this subset of the sites' study.
    epsilon : float, optional
        Make the result differentially private, and charge it to each site's ledger.
    schema : path or mapping, optional
        With an epsilon: the columns' public ranges and categories. By default, the study's.
    delta : float, optional
        With an epsilon. By default, it follows from a noisy count of the rows.
    person : str, optional
        With an epsilon: the column that names the unit of privacy. By default, that is a row.
    max_rows_per_person : int, default 1
        The most that one person's rows weigh together.
    site_epsilons : mapping of str to float, optional
        Lower epsilons for some sites.
    honest_sites : int, optional
        How many sites' noise must suffice. By default, all but one.

    Returns
    -------
    CrossTable
        The `counts`, their labels and Pearson's `test`.
        `to_frame()` gives them as `pandas.crosstab` would.

    Examples
    --------
    >>> table = hr.crosstab(sites, "treated", "died")
    >>> table.index, table.to_frame().shape
    (['false', 'true'], (2, 2))
    """
    if not (isinstance(index, str) and isinstance(columns, str)):
        raise SettingError("A cross-tabulation takes the names of two columns.")
    table: CrossTable = compute(
        sites,
        CrossTabulation(index, columns),
        categorical=categorical,
        subset=subset,
        epsilon=epsilon,
        schema=schema,
        delta=delta,
        person=person,
        max_rows_per_person=max_rows_per_person,
        site_epsilons=site_epsilons,
        honest_sites=honest_sites,
    )
    _warn(() if table.privacy else table.notes)  # noise under an epsilon was asked for
    return table


def correlations(
    sites: Any,
    columns: Sequence[str] = (),
    *,
    method: Method = "pearson",
    drop: str | Sequence[str] = (),
    subset: str | None = None,
) -> Correlations:
    """Correlate each two columns over all the sites, in the rows that have both.

    Parameters
    ----------
    sites : Federation or table
        Sites with the same columns, from `simulate` or `listen`; or one table.
    columns : sequence of str
        By default, all that hold numbers, flags or dates.
    method : {"pearson", "spearman"}
    drop : str or sequence of str
        Columns to leave out.
    subset : str, optional
        Use only the rows of this subset of the sites' study.

    Returns
    -------
    Correlations
        Each of the `pairs`, with its interval. `to_frame()` gives them as `DataFrame.corr` would.

    Examples
    --------
    >>> -1 <= hr.correlations(sites, ["age", "days"])["age", "days"].correlation <= 1
    True
    """
    statistic = checked(PairwiseCorrelations, {"method": method, "columns": as_names(columns)})
    result: Correlations = compute(sites, statistic, drop=drop, subset=subset)
    _warn(result.notes)
    return result


def _warn(notes: Sequence[str]) -> None:
    for note in notes:
        warnings.warn(escaped(note), stacklevel=3)


def compute(
    sites: Any,
    statistic: Statistic | UnsetType = UNSET,
    *,
    drop: str | Sequence[str] = (),
    categorical: str | Sequence[str] = (),
    subset: str | None = None,
    person: str | None = None,
    **privacy: Any,
) -> Any:
    """Any statistic, with the options of `stats`."""
    federation = sites if isinstance(sites, Federation) else Simulation({"local": sites})
    privacy, person = private_terms(privacy, person, federation.study)
    job = statistics_job(privacy, person, as_names(drop), as_names(categorical), {}, statistic)
    if federation.id_columns:
        raise SettingError("Statistics are for sites with the same columns, not for vertical ones.")
    return federation.run(on_subset(job, subset)).result
