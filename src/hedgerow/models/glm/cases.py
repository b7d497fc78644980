"""Which rows a regression rests on: what was done about blanks, and how the rows were weighted."""

from typing import Annotated, Literal

import msgspec

Blanks = Literal["mean", "complete", "impute"]
Estimand = Literal["ate", "att", "overlap"]
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]
Degrees = Annotated[float, msgspec.Meta(gt=0, le=1e12)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
_POPULATIONS: dict[Estimand, str] = {
    "ate": "everyone (ATE)",
    "att": "the treated (ATT)",
    "overlap": "the overlap population",
}
_PADDED = (
    ", some of them complete rows drawn at random. That adds no bias, but estimates differ a "
    "little from those on all the complete cases"
)
KNOWN_WEIGHTS = (
    "Intervals take the weights as known. That is usually conservative: without the confounders "
    "as terms, a 95% interval can cover 99% of the time or more."
)


class Weights(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A description of propensity weights."""

    treatment: str
    estimand: Estimand
    stabilised: bool
    model: str  # the propensity model's hash
    are_capped: bool = False

    @property
    def remark(self) -> str:
        return (
            f"Weights: {'stabilised ' * self.stabilised}propensity weights for {self.treatment!r}, "
            f"for the effect in {_POPULATIONS[self.estimand]}, from the model {self.model[:12]}."
            + " The largest are capped."
            * self.are_capped
        )


class Imputed(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Multiple imputation. The figures are for each coefficient and contrast, by name."""

    imputations: Count
    columns: tuple[str, ...]
    degrees_of_freedom: dict[str, Degrees] = {}
    missing_information: dict[str, Share] = {}
    test_degrees: tuple[Degrees, ...] = ()  # the denominator's, for each term that was tested


class Cases(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How an analysis chose, filled and weighted its rows.

    Attributes
    ----------
    blanks : {"mean", "complete", "impute"}
    excluded : int
        The rows that were left out for a blank, with any that were drawn to hide them.
    is_padded : bool
        Whether any were so drawn.
    imputed : Imputed or None
        The number of `imputations`, the `columns` that had blanks, and by coefficient the
        `degrees_of_freedom` and the fraction of `missing_information`.
    weights : Weights or None
        The `treatment`, the `estimand` and the hash of the propensity `model`.
    """

    blanks: Blanks
    excluded: Count = 0
    is_padded: bool = False
    imputed: Imputed | None = None
    weights: Weights | None = None

    @property
    def remarks(self) -> list[str]:
        method = "complete cases" if self.blanks == "complete" else "the mean, and an indicator"
        if self.blanks == "impute":
            method = "there were none to impute"
        if self.imputed:
            method = (
                f"{self.imputed.imputations} imputations by chained equations, of "
                f"{', '.join(map(repr, self.imputed.columns))}, pooled by Rubin's rules"
            )
            if shares := self.imputed.missing_information.values():
                method += f", with up to {max(shares):.0%} of the information missing"
        rows = "1 row was" if self.excluded == 1 else f"{self.excluded or 'No'} rows were"
        weights = [self.weights.remark, KNOWN_WEIGHTS] if self.weights else []
        return [f"Blanks: {method}. {rows} excluded{_PADDED * self.is_padded}.", *weights]
