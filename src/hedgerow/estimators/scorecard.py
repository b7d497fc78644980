"""Credit scorecards."""

from typing import Any, ClassVar

from msgspec.structs import asdict

from hedgerow.estimators.base import Classifier, Floats
from hedgerow.estimators.parameters import with_parameters
from hedgerow.estimators.trees import Stagewise
from hedgerow.models.model import Model
from hedgerow.models.scorecard import Scorecard, scorecard_of
from hedgerow.models.settings import Points
from hedgerow.runtime.vertical_model import VerticalModel

_USUAL = Points()


@with_parameters
class ScorecardClassifier(Classifier[Model], Stagewise):
    """Points for each bin of each column, which add up to a score for two classes.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> card = hr.ScorecardClassifier(20).fit(sites, "disease", drop="patient_id")
    >>> card.summary().bins[0].column
    '(base)'
    >>> card.predict_points("new_patients.csv").shape
    (20,)
    """

    _model: ClassVar[str] = "scorecard"

    base_points: float = _USUAL.base_points
    base_odds: float = _USUAL.base_odds
    points_to_double: float = _USUAL.points_to_double
    class_weight: Any = None

    def summary(self, site: str | None = None) -> Scorecard:
        """The table of points.

        Parameters
        ----------
        site : str, optional
            For a vertical model: only this site's columns, as that site sees them. Without it,
            every site's part is needed.
        """
        if site is not None:
            return scorecard_of(self._vertical().part_of(site))
        model = self._fitted()
        return scorecard_of(model.open() if isinstance(model, VerticalModel) else model)

    def predict_points(self, X: Any) -> Floats:
        """Each row's total points.

        Parameters
        ----------
        X : table or Federation
            As for `predict_proba`.
        """
        model = self._fitted()
        fitted: Any = model.overview.outline if isinstance(model, VerticalModel) else model
        return fitted.settings.points.of_probabilities(self.predict_proba(X))

    def _could_train(self, task: str | None, settings: Any) -> bool:
        return bool(getattr(settings, "points", None))

    def _parameters_for(self, model: Any, task: str | None, settings: Any) -> dict[str, Any]:
        return super()._parameters_for(model, task, settings) | asdict(settings.points)
