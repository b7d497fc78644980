"""The result of any chi-squared test."""

from typing import Self

import msgspec


class ChiSquared(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A chi-squared test.

    Attributes
    ----------
    statistic : float
    degrees_of_freedom : int
    p_value : float
    p_low : float or None
        If the statistic had to be rounded down to a band, the exact p-value lies between this and
        `p_value`.
    """

    statistic: float
    degrees_of_freedom: int
    p_value: float
    p_low: float | None = None

    @classmethod
    def of(cls, statistic: float, degrees: int, digits: int = 4) -> Self:
        """Rounded, so that all sites come to the same figures."""
        from scipy.special import chdtrc  # slow to import

        statistic = float(f"{max(statistic, 0):.{digits}g}")
        return cls(statistic, degrees, float(f"{chdtrc(degrees, statistic):.{digits}g}"))

    def __str__(self) -> str:
        degrees = f"on {self.degrees_of_freedom} degree{'s' * (self.degrees_of_freedom != 1)}"
        p = "p < 1e-16" if self.p_value < 1e-16 else f"p = {self.p_value:.4g}"
        if self.p_low is None:
            return f"chi-squared = {self.statistic:,.6g} {degrees} of freedom, {p}"
        if self.p_value >= 1e-16:
            p = f"p between {self.p_low:.2g} and {self.p_value:.2g}"
        return f"chi-squared at least {self.statistic:,.4g} {degrees} of freedom, {p}"
