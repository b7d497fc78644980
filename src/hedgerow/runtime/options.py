"""The options of a training job, for each model.

Each is declared once, as a field of a struct: a model's own in `models/settings.py`, and those that
choose a strategy, a protocol or differential privacy here. A field with help is an option. The
estimators' docstrings, the command line and docs/reference.md all read them through `options_of`.
"""

from collections.abc import Iterator
from functools import cache
from os import PathLike
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from msgspec import NODEFAULT, UNSET, Meta, Struct, UnsetType
from msgspec.structs import fields

from hedgerow.models import settings
from hedgerow.models.settings import BucketMechanism, NonNegative, about
from hedgerow.privacy.limits import Delta, Epsilon, RowsPerPerson, SiteCount


class BoostingStrategy(Struct):
    strategy: Annotated[
        Literal["joint", "bagging", "cyclic", "worst-first", "shared-leaves"],
        about(
            "How horizontal sites work together. joint grows each tree by secure aggregation; "
            "under the others, sites choose splits on their own rows."
        ),
    ] = "joint"


class ForestStrategy(Struct):
    strategy: Annotated[
        Literal["joint", "local"],
        about(
            "How horizontal sites work together. joint grows each tree by secure aggregation; "
            "under local, each site grows its own trees."
        ),
    ] = "joint"


class Penalty(Struct, forbid_unknown_fields=True):
    """scikit-learn's ways to state a regression's L1 and L2 penalties."""

    C: Annotated[
        Annotated[float, Meta(gt=0)] | None,
        about("The inverse of the penalty, against the summed loss. Infinity insists on none."),
    ] = None
    alpha: Annotated[
        NonNegative | None, about("The penalty, against the mean loss. 0 insists on none.")
    ] = None
    l1_ratio: Annotated[float, about("The share of that penalty that is L1.", ge=0, le=1)] = 0.0


class Analysis(Struct, forbid_unknown_fields=True):
    """For a horizontal regression: its blanks, and its propensity weights."""

    blanks: Annotated[
        Literal["mean", "complete", "impute"] | None,
        about(
            "For a regression's blanks: the mean and an indicator, complete cases, or multiple "
            "imputation. The default is complete with a formula, and otherwise mean."
        ),
    ] = None
    imputations: Annotated[int, about("For multiple imputation: how many.", ge=2, le=200)] = 20
    auxiliary: Annotated[
        tuple[str, ...] | None,
        about("For multiple imputation: columns outside the formula that help to predict blanks."),
    ] = None
    propensity: Annotated[
        PathLike[str] | None,
        about("A fitted model of the treatment, from which each site weights its rows."),
    ] = None
    estimand: Annotated[
        Literal["ate", "att", "overlap"],
        about("With `propensity`: the effect in everyone, in the treated, or where arms overlap."),
    ] = "ate"
    stabilised: Annotated[
        bool, about("With `propensity`, for ate: multiply the weights by each arm's share.")
    ] = False


_PROTOCOL = about(
    "For vertical sites, sealed needs a third party as the coordinator, and the others do not. The "
    "default is sealed, or two-party when a real label holder coordinates one partner. For "
    "horizontal trees, sealed chooses splits on secret shares, so that nobody sees a histogram."
)


class SealedProtocol(Struct):
    protocol: Annotated[Literal["sealed", "two-party"] | None, _PROTOCOL] = None


class VerticalProtocol(Struct):
    protocol: Annotated[
        Literal["sealed", "two-party", "secureboost", "buckets"] | None, _PROTOCOL
    ] = None
    gradient_sampling: Annotated[
        bool, about("For secureboost: `subsample` favours rows with large gradients.")
    ] = False
    share_first_tree: Annotated[
        bool, about("For secureboost: the first round, too, may use partners' columns.")
    ] = False
    mechanism: Annotated[
        BucketMechanism,
        about("For buckets: randomised response, or noise that favours nearby buckets."),
    ] = "response"


class DifferentialPrivacy(Struct):
    epsilon: Annotated[
        Epsilon | None,
        about(
            "Use differential privacy, with this budget. Settings that are left out are then "
            "chosen to suit it. For buckets, the budget of each of a partner's columns."
        ),
    ] = None
    schema: Annotated[
        PathLike[str] | None,
        about(
            "With `epsilon`: the columns' public ranges and categories. By default, the study's."
        ),
    ] = None
    delta: Annotated[
        Delta | None, about("With `epsilon`. By default 1e-5, or less for large tables.")
    ] = None
    max_rows_per_person: Annotated[
        RowsPerPerson, about("With `epsilon`: the most rows that one person counts as.")
    ] = 1
    site_epsilons: Annotated[
        dict[str, Epsilon] | None, about("A smaller `epsilon` for some sites, by name.")
    ] = None
    honest_sites: Annotated[
        SiteCount | None,
        about("With `epsilon`: how many sites' noise must suffice. By default, all but one."),
    ] = None


_FOREST = (
    settings.ForestSettings,
    ForestStrategy,
    settings.Combining,
    SealedProtocol,
    DifferentialPrivacy,
)
MODELS: dict[str, tuple[type[Struct], ...]] = {  # its settings, then its other groups of options
    "boosting": (
        settings.BoostingSettings,
        BoostingStrategy,
        VerticalProtocol,
        DifferentialPrivacy,
    ),
    "scorecard": (
        settings.ScorecardSettings,
        settings.Points,
        BoostingStrategy,
        VerticalProtocol,
        DifferentialPrivacy,
    ),
    "forest": _FOREST,
    "extra-trees": _FOREST,
    "tree": _FOREST,
    "linear": (settings.LinearSettings, Penalty, Analysis, SealedProtocol, DifferentialPrivacy),
    "svm": (settings.SVMSettings,),
    "kmeans": (settings.KMeansSettings, DifferentialPrivacy),
    "mlp": (settings.MLPSettings,),
}
FIXED: dict[str, dict[str, Any]] = {  # settings that follow from the model's name
    "scorecard": {"max_depth": 1}
    | dict.fromkeys(["loss", "trees_per_round", "huber_delta", "tweedie_power", "aft_scale"]),
    "forest": {"model": "forest"},
    "extra-trees": {"model": "extra-trees"},
    "tree": {"model": "tree", "n_estimators": 1},
}


class Option(NamedTuple):
    name: str
    group: type
    annotation: Any
    default: Any  # None if it has none, or if the help says what it is
    help: str

    @property
    def types(self) -> list[Any]:
        """Those of the values that it takes, besides `words`."""
        return [kind for kind, _ in _alternatives(self.annotation) if not isinstance(kind, str)]

    @property
    def words(self) -> list[str]:
        """The literals that it is declared to take."""
        return words_in(self.annotation)

    @property
    def choices(self) -> list[str]:
        """`words`, or the registry's losses, which are slow to import."""
        if self.name != "loss":
            return self.words
        from hedgerow.models.losses import LOSSES

        return list(LOSSES)

    @property
    def ranges(self) -> list[str]:
        """For each type of number that it takes, such as "int in [1, 16]"."""
        numbers = [pair for pair in _alternatives(self.annotation) if pair[0] in (int, float)]
        return [f"{kind.__name__} in {_interval(limits)}" for kind, limits in numbers if limits]


@cache
def options_in(group: type[Struct]) -> dict[str, Option]:
    options = {}
    for field in fields(group):
        if text := help_in(field.type):
            default = None if field.default in (UNSET, NODEFAULT) else field.default
            options[field.name] = Option(field.name, group, field.type, default, text)
    return options


def options_of(model: str) -> dict[str, Option]:
    return {
        name: option
        for group in MODELS[model]
        for name, option in options_in(group).items()
        if name not in FIXED.get(model, ())
    }


def help_in(annotation: Any) -> str | None:
    metadata = getattr(annotation, "__metadata__", ())
    return next((meta.description for meta in metadata if meta.description), None)


def words_in(annotation: Any) -> list[str]:
    return [kind for kind, _ in _alternatives(annotation) if isinstance(kind, str)]


def _alternatives(annotation: Any, limits: Meta | None = None) -> Iterator[tuple[Any, Meta | None]]:
    """Each word that a literal allows and each other type of a union, with its numeric limits."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        bounded = (meta for meta in arguments[1:] if (meta.ge, meta.gt) != (None, None))
        yield from _alternatives(arguments[0], next(bounded, limits))
    elif origin in (Union, UnionType):
        for argument in arguments:
            yield from _alternatives(argument)
    elif origin is Literal:
        yield from ((word, None) for word in arguments)
    elif annotation not in (NoneType, UnsetType):
        yield origin or annotation, limits


def _interval(limits: Meta) -> str:
    low = f"({limits.gt:g}" if limits.ge is None else f"[{limits.ge:g}"
    if limits.lt is not None:
        return f"{low}, {limits.lt:g})"
    is_bounded = limits.le is not None and limits.le < 1e9  # larger ones only guard arithmetic
    return f"{low}, {limits.le:g}]" if is_bounded else f"{low}, inf)"
