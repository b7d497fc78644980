"""The likelihood-ratio test between two fitted regressions. It needs no site."""

import warnings
from typing import Any

from msgspec import UNSET

from hedgerow.data.roles import without
from hedgerow.errors import SettingError
from hedgerow.models.chi_squared import ChiSquared
from hedgerow.models.glm.predictor import Inference, LinearPredictor
from hedgerow.models.glm.screening import listed
from hedgerow.models.pipeline import ClassicalModel

_WALD = "Use a Wald test instead (test_terms, --test-term)."


def likelihood_ratio_test(first: Any, second: Any) -> ChiSquared:
    """Test a regression against a larger one that contains it, as R's `anova` does.

    The larger may also add a random intercept, or be negative binomial where the smaller is
    Poisson. That variance cannot be negative, so the p-value is from a mixture of chi-squareds.

    Parameters
    ----------
    first, second : fitted regressions
        In either order. They must have been fitted to the same rows, with no penalty.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> small = hr.LogisticRegression(formula="disease ~ age").fit(sites)
    >>> large = hr.LogisticRegression(formula="disease ~ age + treated").fit(sites)
    >>> p_value = hr.likelihood_ratio_test(small, large).p_value
    """
    fits = sorted(map(_Fitted, (first, second)), key=lambda fit: fit.n_parameters)
    small, large = fits
    if small.outcome != large.outcome:
        raise SettingError("The models differ in their label, family, offset or strata.")
    if small.inference.rows_key != large.inference.rows_key:
        raise SettingError(
            f"The models were fitted to different rows ({small.inference.rows:,} and "
            f"{large.inference.rows:,}), or under different weights or offsets. If blanks "
            "exclude rows, declare a subset that has all the larger model's columns, and fit both "
            "to that."
        )
    degrees, gain = large.n_parameters - small.n_parameters, large.likelihood - small.likelihood
    if extra := without(small.features, large.features):
        raise SettingError(f"The models are not nested: only one has {listed(extra)}.")
    if not degrees or small.has_variance > large.has_variance or gain < -small.tolerance:
        raise SettingError("The models are not nested. Compare them by their AIC.")
    if others := without(small.model.design.names, large.model.design.names):
        message = f"The test holds only if the larger model's terms can make {listed(others)}."
        warnings.warn(message, stacklevel=2)
    test = ChiSquared.of(2 * gain, degrees, digits=6)
    if small.has_variance == large.has_variance:
        return test
    fewer = ChiSquared.of(2 * gain, degrees - 1, 6).p_value if degrees > 1 else float(gain <= 0)
    return ChiSquared(test.statistic, degrees, (test.p_value + fewer) / 2)


class _Fitted:
    def __init__(self, estimator: Any) -> None:
        model = getattr(estimator, "model_", estimator)
        if not (isinstance(model, ClassicalModel) and isinstance(model.head, LinearPredictor)):
            raise SettingError("A likelihood-ratio test is for two fitted horizontal regressions.")
        settings: Any = model.settings
        head, inference = model.head, model.head.inference or Inference(())
        if inference.is_pseudo:
            raise SettingError(f"With weights or a person, the likelihood gives no test. {_WALD}")
        if inference.log_likelihood is UNSET or not inference.rows_key:
            raise SettingError(
                "A model has no log-likelihood to compare. It must be the coordinator's copy of an "
                "unpenalised horizontal fit, with no imputation."
            )
        if head.site_variance is not UNSET and inference.dispersion and settings.reml is not False:
            raise SettingError(
                f"REML fits cannot be compared. Fit them with reml=False (--no-reml). {_WALD}"
            )
        self.model, self.inference, self.likelihood = model, inference, inference.log_likelihood
        self.n_parameters = inference.n_parameters or 0
        self.features = [feature.name for feature in model.features]
        self.outcome = (
            model.target,
            head.offset,
            settings.stratify,
            settings.distribution == "gamma",
        )
        self.has_variance = bool(settings.random_intercept or inference.theta_error)
        self.tolerance = 0.5 if head.baseline else 0.05  # Cox's likelihood is approximate
