"""Each model's settings, declared once with their limits, defaults and help.

The estimators, the command line and docs/reference.md are built from these declarations, so this
module imports nothing that is slow to load. Names follow scikit-learn. Class names, field names
and the order of fields reach job hashes and stored models.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import UNSET, Meta, UnsetType

from hedgerow.errors import SettingError

MAX_FOREST_DEPTH = 64
MAX_CLUSTERS = 1000
MAX_COMPONENTS = 16_384
MAX_CONTRASTS = 20  # each is an equation in the covariance matrix
USUAL_NEWTON_SIZE = 500  # coefficients
_USUAL_COMPONENTS = 1024
_SMALL_CLUSTER = 200  # rows


def about(text: str, **limits: Any) -> Meta:
    """An option's help and limits. Other options are named in `backticks`. Where the default is
    None, the text says what that comes to."""
    return Meta(description=text, **limits)


Checked = TypeVar("Checked")
Share = Annotated[float, Meta(gt=0, le=1)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]
NonNegative = Annotated[float, Meta(ge=0, le=1e30)]
Weight = Annotated[float, Meta(ge=-1e100, le=1e100)]
Grid = tuple[tuple[Weight, ...], ...]
Iterations = Annotated[int, Meta(ge=1, le=100_000)]
Rows = Annotated[int, Meta(ge=1, le=1 << 30)]
Columns = Annotated[int, Meta(ge=1, le=1 << 30)]
Units = Annotated[int, Meta(ge=1, le=4096)]
ModelName = Literal[
    "boosting", "scorecard", "forest", "extra-trees", "tree", "linear", "svm", "kmeans", "mlp"
]
Strategy = Literal["joint", "local", "bagging", "cyclic", "worst-first", "shared-leaves"]
Activation = Literal["relu", "tanh", "logistic", "identity"]
BucketMechanism = Literal["response", "distance"]
ClassWeights = Literal["balanced"] | dict[str, NonNegative]
Seed = Annotated[
    int,
    about(
        "Seeds samples, rounding and the validation split; never keys, masks or privacy noise.",
        ge=0,
        le=(1 << 63) - 1,
    ),
]
_CLASS_WEIGHT = about('A weight for each class, or "balanced" for equal total weights.')
_PATIENCE = about("Stop after this many rounds with no gain in the loss.", ge=1)


class TreeSettings(
    msgspec.Struct, frozen=True, kw_only=True, tag_field="family", forbid_unknown_fields=True
):
    n_estimators: Annotated[Iterations, about("Trees in a forest, or rounds of boosting.")] = 100
    max_bins: Annotated[
        int,
        about(
            "Bins for each column, one of them for missing values. Vertical training defaults "
            "to 64, or to 16 for buckets.",
            ge=3,
            le=256,
        ),
    ] = 256
    min_samples_leaf: Annotated[Rows, about("The fewest rows that a leaf's value rests on.")] = 20
    class_weight: Annotated[ClassWeights | None, _CLASS_WEIGHT] = None
    random_state: Seed = 0

    def __eq__(self, other: object) -> bool:
        """To Python 1 equals 1.0, but as `max_features` they mean one column and all of them."""
        ours, theirs = (getattr(settings, "max_features", None) for settings in (self, other))
        return type(ours) is type(theirs) and msgspec.Struct.__eq__(self, other) is True

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = msgspec.Struct.__hash__


class Points(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How a scorecard's log-odds become points."""

    base_points: Annotated[float, about("The points at `base_odds`.", ge=-1e6, le=1e6)] = 600.0
    base_odds: Annotated[
        float, about("The odds against the positive class, as good to bad.", ge=1e-6, le=1e6)
    ] = 50.0
    points_to_double: Annotated[
        float, about("The points that double those odds.", gt=0, le=1e6)
    ] = 20.0

    @property
    def per_logit(self) -> float:
        return self.points_to_double / math.log(2)

    def of(self, logits: Any) -> Any:
        return self.base_points - self.per_logit * (logits + math.log(self.base_odds))

    def of_probabilities(self, probabilities: Any) -> Any:
        """From (rows, 2). Rows with no prediction get none."""
        import numpy as np

        against, positive = np.log(np.maximum(probabilities, 1e-300)).T
        return self.of(positive - against)


class BoostingSettings(TreeSettings, frozen=True, kw_only=True, tag="boosting"):
    model: ClassVar[ModelName] = "boosting"

    loss: Annotated[
        str | None, about("What boosting minimises. By default, the task's usual loss.")
    ] = None
    max_depth: Annotated[int, about("The depth of each tree.", ge=1, le=16)] = 6
    learning_rate: Annotated[float, about("Shrinks each tree's leaf values.", gt=0, le=10)] = 0.1
    trees_per_round: Annotated[
        int, about("Subsampled trees to average in each round, for each output.", ge=1, le=1000)
    ] = 1
    subsample: Annotated[Share, about("The share of the rows to sample for each round.")] = 1.0
    max_features: Annotated[
        Columns | Share,
        about("Columns to sample for each round: a count, or a share. 1 is one, and 1.0 is all."),
    ] = 1.0
    l1_regularization: Annotated[NonNegative, about("The L1 penalty on leaf values.")] = 0.0
    l2_regularization: Annotated[NonNegative, about("The L2 penalty on leaf values.")] = 1.0
    monotonic_cst: Annotated[
        dict[str, Literal[-1, 0, 1]],
        about(
            "Monotone constraints: 1 if scores may only rise with a column, and -1 if they may "
            "only fall. Give them by column name, or as a sign for each feature."
        ),
    ] = {}
    huber_delta: Annotated[
        Positive | None,
        about("Where the Huber loss turns linear. By default, the label's interquartile range."),
    ] = None
    tweedie_power: Annotated[float, about("The Tweedie loss's variance power.", gt=1, lt=2)] = 1.5
    aft_scale: Annotated[
        Positive, about("For survival: the standard deviation of the logarithm of time.")
    ] = 1.0
    n_iter_no_change: Annotated[int, _PATIENCE] = 10
    points: Points | UnsetType = UNSET  # if it is a scorecard

    def __post_init__(self) -> None:
        if self.loss is not None:
            from hedgerow.models.losses import loss_named  # which is slow to import

            loss_named(self.loss)

    def columns_per_round(self, n_columns: int) -> int:
        if isinstance(self.max_features, int):
            return min(self.max_features, n_columns)
        return max(1, round(self.max_features * n_columns))


class ScorecardSettings(BoostingSettings, frozen=True, kw_only=True):
    """A scorecard's own defaults. Its job and its model have plain `BoostingSettings`."""

    max_bins: Annotated[
        int, about("Bins for each column, one of them for missing values.", ge=3, le=256)
    ] = 32
    learning_rate: Annotated[float, about("Shrinks each tree's leaf values.", gt=0, le=1)] = 0.5


class ForestSettings(TreeSettings, frozen=True, kw_only=True, tag="forest"):
    """A single tree is a forest of one, on all the rows."""

    model: Literal["forest", "extra-trees", "tree"] = "forest"
    criterion: Annotated[
        Literal["gini", "entropy", "squared_error", "poisson"] | None,
        about("The impurity that splits reduce. By default, the task's usual one."),
    ] = None
    max_depth: Annotated[
        int,
        about(
            "The most levels in a tree. Vertical training defaults to 7.", ge=1, le=MAX_FOREST_DEPTH
        ),
    ] = MAX_FOREST_DEPTH
    max_features: Annotated[
        Columns | Share | Literal["sqrt", "log2"] | None,
        about(
            "Columns to sample for each node: a count, a share or a rule. 1 is one, and 1.0 is "
            "all. By default sqrt for a forest of classifiers, and otherwise all."
        ),
    ] = None
    bootstrap: Annotated[
        bool | None,
        about("Give each tree a Poisson bootstrap sample. By default, only in a random forest."),
    ] = None

    def __post_init__(self) -> None:
        if self.model == "tree" and self.n_estimators != 1:
            raise ValueError("A single tree cannot have several trees")

    @property
    def resamples(self) -> bool:
        return self.model == "forest" if self.bootstrap is None else self.bootstrap

    def columns_per_node(self, n_columns: int, is_classifier: bool) -> int:
        wanted = self.max_features or ("sqrt" if is_classifier and self.model != "tree" else 1.0)
        if isinstance(wanted, str):
            return max(1, int(math.sqrt(n_columns) if wanted == "sqrt" else math.log2(n_columns)))
        if isinstance(wanted, int):
            return min(wanted, n_columns)
        return max(1, int(wanted * n_columns))


AnySettings = BoostingSettings | ForestSettings


class Combining(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How trees that sites grew apart become one model."""

    combine: Annotated[
        Literal["all", "size", "score", "random", "best", "representative", "merge"],
        about("With the `strategy` local: how the sites' trees are weighted, chosen or merged."),
    ] = "size"
    n_kept: Annotated[
        Annotated[int, Meta(ge=1)] | None, about("Trees to keep, if `combine` is random or best.")
    ] = None


class ClassicalSettings(
    msgspec.Struct, frozen=True, kw_only=True, tag_field="family", forbid_unknown_fields=True
):
    model: ClassVar[str]

    min_samples_leaf: Annotated[
        Rows,
        about(
            "The fewest rows that a released value may rest on. An estimator that is fitted to "
            "one table defaults to 1."
        ),
    ] = 20
    random_state: Seed = 0


class LinearSettings(ClassicalSettings, frozen=True, kw_only=True, tag="linear"):
    """The fit minimises the summed loss + l1 |b| + l2 b**2 / 2, over the scaled columns. With
    neither given there is no penalty, unless the data leave no other way to get a model."""

    model: ClassVar[str] = "linear"

    l1_regularization: Annotated[
        NonNegative | None, about("The L1 penalty on scaled coefficients, against the summed loss.")
    ] = None
    l2_regularization: Annotated[
        NonNegative | None,
        about("The L2 penalty, likewise. By default none, unless no unpenalised fit exists."),
    ] = None
    penalty_per_row: bool = False  # whether the penalty stands against the mean loss instead
    solver: Annotated[
        Literal["auto", "newton", "lbfgs"],
        about(
            f"auto is Newton's method up to {USUAL_NEWTON_SIZE} coefficients. L-BFGS gives no "
            "standard errors, and an L1 penalty always takes it."
        ),
    ] = "auto"
    max_iter: Annotated[Iterations, about("The most iterations of the solver.")] = 1000
    class_weight: Annotated[ClassWeights | UnsetType, _CLASS_WEIGHT] = UNSET
    stratify: Annotated[
        bool, about("For Cox regression: a baseline hazard, and risk sets, for each site.")
    ] = False
    formula: Annotated[
        str | UnsetType,
        about("The label and the terms in R's notation, such as 'y ~ ns(age, df=3) + sex * arm'."),
    ] = UNSET
    distribution: Annotated[
        Literal["gamma", "negative_binomial"] | UnsetType,
        about("For positive amounts, or overdispersed counts. Both have a log link."),
    ] = UNSET
    errors: Annotated[
        Literal["model", "robust"] | UnsetType,
        about(
            "Standard errors: model-based, or sandwich errors, which are clustered if there is a "
            "person. By default robust if there are weights or a person."
        ),
    ] = UNSET
    random_intercept: Annotated[
        bool | UnsetType, about("For linear and logistic models: a random intercept by site.")
    ] = UNSET
    reml: Annotated[
        bool | UnsetType,
        about(
            "With a linear model's `random_intercept`: REML, the default, or maximum likelihood, "
            "which likelihood-ratio tests need."
        ),
    ] = UNSET
    contrasts: Annotated[
        Annotated[tuple[dict[str, Weight], ...], Meta(max_length=MAX_CONTRASTS)] | UnsetType,
        about("Sums of coefficients to estimate, such as 'ward=north - ward=south'."),
    ] = UNSET
    test_terms: Annotated[
        Annotated[tuple[str, ...], Meta(max_length=MAX_CONTRASTS)] | UnsetType,
        about("Terms for a Wald test that all their coefficients are 0, such as a text column."),
    ] = UNSET
    test_hazards: Annotated[
        bool | UnsetType, about("For Cox regression: test that hazards are proportional.")
    ] = UNSET

    @property
    def may_choose_penalty(self) -> bool:
        return self.l1_regularization is None and self.l2_regularization is None

    def takes_newton(self, size: int) -> bool:
        """With so many coefficients. The other solver is L-BFGS."""
        is_chosen = self.solver == "newton" or (self.solver == "auto" and size <= USUAL_NEWTON_SIZE)
        return is_chosen and not self.l1_regularization


class SVMSettings(ClassicalSettings, frozen=True, kw_only=True, tag="svm"):
    model: ClassVar[str] = "svm"

    kernel: Annotated[
        Literal["linear", "rbf"], about("rbf is approximated by random Fourier features.")
    ] = "linear"
    C: Annotated[
        float,
        about("The weight of the summed loss against half the squared weights.", ge=1e-12, le=1e12),
    ] = 1.0
    gamma: Annotated[
        Annotated[float, Meta(gt=0, le=1e12)] | Literal["scale", "auto"] | None,
        about(
            "The RBF kernel's coefficient, on scaled columns. scale, the default, is one over the "
            "number of features; auto counts each category as a feature."
        ),
    ] = None
    n_components: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_COMPONENTS)] | None,
        about(f"Random Fourier features for the RBF kernel. By default {_USUAL_COMPONENTS:,}."),
    ] = None
    tube: Annotated[
        NonNegative | None,
        about(
            "For regression: errors to ignore, in standard deviations of the label. By default "
            "0.1. It is not a privacy budget."
        ),
    ] = None
    class_weight: Annotated[ClassWeights | None, _CLASS_WEIGHT] = None
    max_iter: Annotated[Iterations, about("The most iterations of the solver.")] = 1000
    tol: Annotated[NonNegative, about("The relative gain at which to stop.")] = 1e-5

    def __post_init__(self) -> None:
        if self.kernel == "linear" and (self.gamma or self.n_components):
            raise ValueError("gamma and the number of components apply only to the kernel 'rbf'")

    @property
    def n_frequencies(self) -> int:
        """Each gives two Fourier features, its cosine and its sine."""
        n_components = self.n_components or _USUAL_COMPONENTS
        return math.ceil(n_components / 2) if self.kernel == "rbf" else 0


class KMeansSettings(ClassicalSettings, frozen=True, kw_only=True, tag="kmeans"):
    model: ClassVar[str] = "kmeans"

    n_clusters: Annotated[int, about("The number of clusters.", ge=1, le=MAX_CLUSTERS)] = 8
    init: Annotated[
        Grid | None,
        about(
            "Starting centres, in the table's own units. By default they are found by splitting "
            "clusters, which shows no row."
        ),
    ] = None
    n_init: Annotated[
        Annotated[int, Meta(ge=1, le=100)] | None,
        about(
            f"Keep the best of this many runs. By default 4 with under {_SMALL_CLUSTER} rows a "
            "cluster, and otherwise 1."
        ),
    ] = None
    max_iter: Annotated[Iterations, about("The most passes over the rows.")] = 300
    tol: Annotated[
        NonNegative, about("Stop once the centres move this little, relative to the variance.")
    ] = 1e-4
    scale: Annotated[bool, about("Measure distance in each column's standard deviations.")] = True
    batch_size: Annotated[
        Rows | None, about("Rows in a batch, over all sites. It chooses mini-batch k-means.")
    ] = None
    max_no_improvement: Annotated[
        Rows, about("With `batch_size`: stop after this many batches with no gain.")
    ] = 10

    def __post_init__(self) -> None:
        if self.init is not None and len(self.init) != self.n_clusters:
            raise ValueError(f"init has {len(self.init)} centres, not {self.n_clusters}")
        if self.init is not None and (self.n_init or 1) > 1:
            raise ValueError("n_init must be 1 when init gives the centres")

    def n_starts(self, n_rows: int) -> int:
        """Small clusters leave little room to find a good start, and are quick to try again."""
        is_small = n_rows < _SMALL_CLUSTER * self.n_clusters
        return self.n_init or (4 if is_small and self.init is None else 1)


class MLPSettings(ClassicalSettings, frozen=True, kw_only=True, tag="mlp"):
    model: ClassVar[str] = "mlp"

    hidden_layer_sizes: Annotated[
        tuple[Units, ...], about("The units in each hidden layer.", min_length=1, max_length=8)
    ] = (100,)
    activation: Annotated[Activation, about("The hidden units' activation function.")] = "relu"
    l2_regularization: Annotated[
        NonNegative | None,
        about(
            "The L2 penalty on weights. By default 1e-4 for classes; for regression it follows "
            "the training error."
        ),
    ] = None
    batch_size: Annotated[
        Rows | None, about("Rows in a step, at a site of average size. By default 200 at most.")
    ] = None
    learning_rate: Annotated[float, about("The size of the sites' steps.", gt=0, le=10)] = 0.05
    max_iter: Annotated[
        Iterations, about("Rounds of federated averaging, each at least one pass over the rows.")
    ] = 60
    tol: Annotated[NonNegative, about("The least fall in the loss that counts as a gain.")] = 1e-4
    n_iter_no_change: Annotated[int, _PATIENCE] = 10


def checked(
    kind: type[Checked], values: Mapping[str, Any], aliases: Mapping[str, str] = {}
) -> Checked:
    """Build a settings struct, or say which setting is out of range, by its alias if it has one."""
    try:
        plain = msgspec.to_builtins(values, enc_hook=_from_numpy)
        return msgspec.convert(plain, kind)
    except (msgspec.ValidationError, TypeError) as error:
        problem, _, path = str(error).partition(" - at `$.")
        name, problem = path.rstrip("`") or "a setting", problem.rstrip(".")
        problem = problem.replace("`int`", "a whole number").replace("`float`", "a number")
        raise SettingError(f"Bad value for {aliases.get(name, name)}: {problem}.") from None


def _from_numpy(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"{value!r} is not a plain value")
    return value.tolist()
