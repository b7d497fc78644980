"""Contributions and reason codes, for any fitted estimator that has them."""

from typing import Any

from numpy.typing import NDArray

from hedgerow.errors import SettingError
from hedgerow.estimators.base import Estimator, _joint_result
from hedgerow.models.contributions import Contributions, Explainer
from hedgerow.protocols.scoring.joint import Values
from hedgerow.runtime.vertical_model import VerticalModel


def explain(model: Estimator[Any], X: Any, *, background: Any = None) -> Contributions:
    """What each column adds to each row's score: Shapley values, for trees and regressions.

    Parameters
    ----------
    model : estimator
    X : table or Federation
        A vertical model takes its sites. Each partner must consent, and counts the scores.
    background : table, optional
        Rows to compare with, in place of the training rows. A site's copy of a model of trees has
        no node sizes, and needs them: the site's own table serves.

    Examples
    --------
    >>> explained = hr.explain(hr.load("model.json"), "new_patients.csv")
    >>> frame = explained.to_frame()
    """
    if isinstance(fitted := model._fitted(), VerticalModel):
        explained = _jointly(fitted, X, 1, background).explained
        assert explained
        return explained
    rows = [] if background is None else [Estimator._table(model, background)]
    return Explainer(fitted, *rows)(model._table(X))


def predict(
    model: Estimator[Any], X: Any, *, reasons: int | None = None, background: Any = None
) -> dict[str, NDArray[Any]]:
    """The columns that `hedgerow predict` writes, without any ids. For a vertical model they
    include `source`.

    Parameters
    ----------
    model, X, background
        As for `explain`.
    reasons : int, optional
        How many reason codes to add.

    Examples
    --------
    >>> columns = hr.predict(hr.load("model.json"), "new_patients.csv", reasons=2)
    >>> columns["reason_1"].shape
    (20,)
    """
    if reasons is None and background is not None:
        raise SettingError("A background goes with reasons.")
    if isinstance(fitted := model._fitted(), VerticalModel):
        values = _jointly(fitted, X, reasons, background)
        return values.columns(fitted.part_of(fitted.overview.outline.label_site), reasons or 0)
    columns = fitted.prediction_columns(fitted.predict(model._table(X)))
    if reasons is None:
        return columns
    return columns | explain(model, X, background=background).reasons(reasons)


def _jointly(model: VerticalModel, sites: Any, reasons: int | None, background: Any) -> Values:
    if background is not None:
        raise SettingError("A vertical model's reasons take no background, but its training rows.")
    return _joint_result(model, sites, "npy", Values, reasons)
