"""Before training on sites that are matched by an id: their overlap, what their columns are worth,
and tests on rows that a job has left out."""

import secrets
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from hedgerow.data.roles import NO_LABEL, Fold, Roles
from hedgerow.data.write import as_frame
from hedgerow.errors import DataError, PolicyError, RemoteError, SettingError, escaped
from hedgerow.models.settings import checked
from hedgerow.models.validation_tables import Validation
from hedgerow.models.vertical.label_led import TwoParty
from hedgerow.protocols.scoring.held_out import KINDS, HeldOutJob
from hedgerow.protocols.vertical.job import VerticalJob
from hedgerow.protocols.vertical.overlap import OverlapCount, OverlapJob
from hedgerow.protocols.vertical.screening import ColumnValue, Screened, ScreeningJob
from hedgerow.runtime.api import as_names
from hedgerow.runtime.coordinator import Federation
from hedgerow.runtime.jobs import training_job
from hedgerow.runtime.vertical_model import _kind_of

_MOST_TREES, _FEWEST_TREES, _IDS_A_TREE = 50, 5, 40
_SETTINGS = {"max_depth": 3, "learning_rate": 0.2, "max_bins": 32}
_N_FOLDS = 3  # one of which is the lift's test


class Lift(msgspec.Struct, frozen=True):
    """The AUC of a joint model less that of the label holder's own, on the same test `rows`, with
    a 95% interval from `low` to `high`."""

    estimate: float
    low: float
    high: float
    standard_error: float
    joint_auc: float
    own_auc: float
    rows: int


class Screening(msgspec.Struct, frozen=True):
    """What the sites' columns are worth.

    Attributes
    ----------
    label_site : str
        The site that holds the label.
    common, rows : int
        The number of common ids, and of the label holder's rows that have one.
    columns : list
        Each one's `site`, `column` and `information_value`, the highest first.
    lift : Lift or None
        The gain in AUC: its `estimate`, its 95% interval from `low` to `high`, and the `joint_auc`
        and `own_auc`. None if it was not asked for, or a site refused it.
    notes : list of str
        What was merged or left out.
    """

    label_site: str
    common: int
    rows: int
    columns: list[ColumnValue]
    lift: Lift | None
    notes: list[str]

    def to_frame(self) -> Any:
        """The columns' information values, as a pandas data frame."""
        return as_frame(msgspec.to_builtins(self.columns))


def overlap(sites: Federation, *, protocol: str | None = None) -> OverlapCount:
    """Count the ids that all the sites have. No site learns which they are.

    Parameters
    ----------
    sites : Federation
        Sites that are matched by an id, from `simulate` or `listen`.
    protocol : {"sealed", "two-party"}, optional
        With a third party as the coordinator, or two sites alone. By default, as in `fit`.

    Returns
    -------
    OverlapCount
        The number of `common` ids, and of each site's `ids`.

    Examples
    --------
    >>> vertical = hr.simulate(["bank.csv", "telco.csv"], id="customer")
    >>> hr.overlap(vertical).common > 0
    True
    """
    fields = _vertical_fields(sites, protocol)
    run = sites.run(OverlapJob(roles=Roles(label=NO_LABEL), **fields))
    found: OverlapCount = run.result
    common = min(found.common, *found.ids.values())  # an earlier answer may exceed a shorter list
    return OverlapCount(common, found.ids, run.notes)


def screen(
    sites: Federation,
    label: str | None = None,
    *,
    drop: str | Sequence[str] = (),
    categorical: str | Sequence[str] = (),
    person: str | None = None,
    label_site: str | None = None,
    bins: int = 10,
    lift: bool = True,
    n_estimators: int | None = None,
    max_depth: int | None = None,
    protocol: str | None = None,
    random_state: int = 0,
    progress: Callable[[int, int], None] | None = None,
) -> Screening:
    """Each column's information value, and the lift of a joint model over the label holder's own.

    Parameters
    ----------
    sites : Federation
        Sites that are matched by an id, from `simulate` or `listen`.
    label : str, optional
        A column of two classes. It may be left out if the sites' study declares one label.
    drop : str or list of str
        Columns to leave out. ``"telco.age"`` is that column at that site alone.
    categorical : str or list of str
        Columns of codes, to be read as text.
    person : str, optional
        The id column, if the label holder has several rows for some ids.
    label_site : str, optional
        Whose label to use, if several sites have one.
    bins : int, default=10
        The most bins of a column of numbers, up to 31. Blanks have one more.
    lift : bool, default=True
        Train boosted trees on two thirds of the rows, and test them on the rest.
    n_estimators, max_depth : int, optional
        Of those trees. By default 50, or fewer on under 2,000 common ids, of depth 3.
    protocol : {"sealed", "two-party"}, optional
        As for `overlap`.
    random_state : int, default=0
        Seeds the choice of test rows.
    progress : callable, optional
        Called with the trees done and their total.

    Returns
    -------
    Screening

    Examples
    --------
    >>> vertical = hr.simulate(["bank.csv", "telco.csv"], id="customer")
    >>> list(hr.screen(vertical, "default", lift=False).to_frame())
    ['site', 'column', 'information_value']
    """
    fields = _vertical_fields(sites, protocol)
    if not (label := label or (sites.study.only("label") if sites.study else None)):
        raise SettingError("Say which column is the label.")
    named = {"drop": as_names(drop), "categorical": as_names(categorical)}
    roles = checked(Roles, {"label": label, "person": person, **named})
    fields |= {"roles": roles, "task": "classification", "label_site": label_site, "bins": bins}
    job = checked(ScreeningJob, fields)
    fold = checked(Fold, {"index": 0, "count": _N_FOLDS, "seed": random_state})
    given = {"n_estimators": n_estimators, "max_depth": max_depth}
    given = {name: value for name, value in given.items() if value is not None}
    if given and not lift:
        raise SettingError("The trees' settings apply only to the lift.")

    def trial(**usual: int) -> VerticalJob:
        values = _SETTINGS | usual | given | {"protocol": job.protocol and job.protocol.name}
        options: dict[str, Any] = {"id_columns": job.id_columns, "label_site": label_site}
        training = training_job("boosting", values, roles, "classification", **options)
        assert isinstance(training, VerticalJob)
        return msgspec.structs.replace(training, test_fold=fold, n_planned=2)

    trial()  # bad settings must not cost a job
    run = sites.run(job)
    found: Screened = run.result
    gain, notes = None, run.notes
    if lift:
        n_trees = min(max(found.common // _IDS_A_TREE, _FEWEST_TREES), _MOST_TREES)
        try:
            training = trial(n_estimators=n_trees, min_samples_leaf=max(found.floor, 20))
            trained = sites.run(training, progress=progress)
            tested = run_test(trained.result, sites, fold, wants_lift=True)
            gain, notes = _lift(tested), notes + trained.notes + tested.notes
        except (DataError, PolicyError, RemoteError, SettingError) as refusal:  # keep the values
            notes = [*notes, f"There is no lift. {refusal}"]
            warnings.warn(escaped(notes[-1]), stacklevel=2)
    columns = sorted(found.columns, key=lambda column: -column.information_value)
    notes = list(dict.fromkeys(notes))
    return Screening(found.label_site, found.common, found.rows, columns, gain, notes)


def run_test(
    overview: Any, sites: Federation, fold: Fold | UnsetType = UNSET, wants_lift: bool = False
) -> Validation:
    """Of the vertical model that these sites have just trained, on its fold or its test column."""
    outline, scoring = overview.outline, _kind_of(overview).scoring
    job = HeldOutJob(
        model=outline.name,
        id_columns=outline.id_columns,
        result=secrets.token_hex(8),
        form="metrics",
        outline=outline,
        kind=next(name for name, (kind, _) in KINDS.items() if kind is scoring),
        is_binary=overview.task == "binary",
        test_fold=fold,
        wants_lift=wants_lift,
    )
    run = sites.run(job)
    return msgspec.structs.replace(run.result, notes=run.notes)


def _lift(tested: Validation) -> Lift:
    figures = {figure.metric: figure for figure in tested.figures}
    if not {"lift", "auc", "own_auc"} <= figures.keys():
        raise SettingError("The test rows have only one class. Bring more rows.")
    gain, metrics = figures["lift"], tested.metrics()
    spread = (gain.low or 0.0, gain.high or 0.0, gain.standard_error or 0.0)
    return Lift(gain.estimate, *spread, metrics["auc"], metrics["own_auc"], int(metrics["rows"]))


def _vertical_fields(sites: Any, protocol: str | None) -> dict[str, Any]:
    if not (isinstance(sites, Federation) and sites.id_columns):
        raise SettingError("This is for sites that are matched by an id: simulate(tables, id=...).")
    if protocol not in (None, "sealed", TwoParty.name):
        raise SettingError("The protocol must be sealed or two-party.")
    is_alone = (protocol or sites.default_protocol) == TwoParty.name
    return {"id_columns": sites.id_columns, "protocol": TwoParty() if is_alone else None}
