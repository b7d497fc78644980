"""Survival curves, the log-rank test and cumulative incidence in Python."""

from typing import Any

from hedgerow.errors import DataError, SettingError
from hedgerow.models.chi_squared import ChiSquared
from hedgerow.models.settings import checked
from hedgerow.protocols.horizontal.incidence import Incidence, IncidenceJob
from hedgerow.protocols.horizontal.kaplan_meier import Curve, KaplanMeierJob
from hedgerow.runtime.analyses import with_weights
from hedgerow.runtime.coordinator import Federation
from hedgerow.runtime.jobs import on_subset
from hedgerow.runtime.simulation import Simulation


def kaplan_meier(
    sites: Any,
    time: str,
    event: str,
    *,
    by: str | None = None,
    entry: str | None = None,
    min_events: int | None = None,
    subset: str | None = None,
    propensity: Any = None,
    estimand: str | None = None,
) -> Curve | dict[str, Curve]:
    """The survival curve of a federation or a table (Kaplan and Meier, 1958).

    Parameters
    ----------
    sites : Federation or table
    time : str
        The column of times to the event or to censoring.
    event : str
        The column that is true if the event was seen.
    by : str, optional
        A column of groups. The result is then a dict, with a curve for each, and every curve has
        the `log_rank` test.
    entry : str, optional
        The column of times at which rows came under study. By default, the study's.
    min_events : int, optional
        The fewest events in a step of the curve. By default 20, or 1 for one table.
    subset : str, optional
        Use only the rows of this subset in the sites' study.
    propensity : estimator or path, optional
        A fitted model of the treatment. The result is then a dict, with a weighted curve for each
        arm, and robust intervals.
    estimand : {"ate", "att", "overlap"}, optional
        With `propensity`: whose survival to estimate. By default, everyone's.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> curve = hr.kaplan_meier(sites, "days", "died")
    >>> one_year = curve.at([365])
    """
    columns = {"time": time, "event": event, "by": by, "entry": entry}
    weights = propensity, estimand
    curves: dict[str, Curve] = _run(sites, KaplanMeierJob, columns, min_events, subset, weights)
    return curves["all"] if by is None and propensity is None else curves


def log_rank(
    sites: Any,
    time: str,
    event: str,
    by: str,
    *,
    entry: str | None = None,
    subset: str | None = None,
) -> ChiSquared:
    """The log-rank test that the groups of `by` have the same survival.

    It is the `log_rank` of the curves from `kaplan_meier`.

    Parameters
    ----------
    sites, time, event, by, entry, subset
        As for `kaplan_meier`.

    Examples
    --------
    >>> hr.log_rank(sites, "days", "died", "treated").degrees_of_freedom
    1
    """
    columns = {"time": time, "event": event, "by": by, "entry": entry}
    curve: Curve = next(iter(_run(sites, KaplanMeierJob, columns, None, subset).values()))
    if curve.log_rank is None:
        raise DataError("A log-rank test needs two groups that have curves, at the same times.")
    return curve.log_rank


def cumulative_incidence(
    sites: Any,
    time: str,
    event: str,
    *,
    censored: str | int | None = None,
    by: str | None = None,
    entry: str | None = None,
    min_events: int | None = None,
    subset: str | None = None,
) -> dict[str, Incidence] | dict[str, dict[str, Incidence]]:
    """The chance of each of several competing causes over time, by the Aalen-Johansen estimator.

    Parameters
    ----------
    sites : Federation or table
    time : str
        The column of times to the event or to censoring.
    event : str
        The column that names the cause, or that there was none.
    censored : str or int, optional
        Its value for no event. By default 0, no or false.
    by : str, optional
        A column of groups.
    entry : str, optional
        The column of times at which rows came under study. By default, the study's.
    min_events : int, optional
        The fewest events in a step of the curve. By default 20, or 1 for one table.
    subset : str, optional
        Use only the rows of this subset in the sites' study.

    Returns
    -------
    dict
        A `CumulativeIncidence` for each cause; with `by`, such a dict for each group.

    Examples
    --------
    >>> table = {"days": [3, 5, 8, 9], "cause": [1, 2, 0, 1]}
    >>> hr.cumulative_incidence(table, "days", "cause")["1"].incidence
    [0.25, 0.25, 0.75]
    """
    columns = {"time": time, "event": event, "by": by, "entry": entry}
    columns["censored"] = None if censored is None else str(censored)
    curves: dict[str, dict[str, Incidence]] = _run(sites, IncidenceJob, columns, min_events, subset)
    return curves["all"] if by is None else curves


def _run(
    sites: Any,
    kind: type[KaplanMeierJob],
    values: dict[str, Any],
    min_events: int | None,
    subset: str | None,
    weights: tuple[Any, str | None] = (None, None),
) -> Any:
    if not isinstance(sites, Federation):
        min_events = 1 if min_events is None else min_events
        sites = Simulation({"local": sites})
    elif sites.id_columns:
        raise SettingError("Survival curves are for sites that have the same columns.")
    elif values["entry"] is None and sites.study and sites.study.only("label"):
        values["entry"] = sites.study.only("entry")
    job = checked(kind, values | {"min_events": 20 if min_events is None else min_events})
    return sites.run(on_subset(with_weights(job, *weights), subset)).result
