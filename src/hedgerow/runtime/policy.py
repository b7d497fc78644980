"""A site's own rules, and the check of a job against them."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, get_args

import msgspec

from hedgerow.data.preparation import Condition, Preparation
from hedgerow.data.source import ReadOptions
from hedgerow.data.table import Table, fold
from hedgerow.errors import PolicyError, SettingError
from hedgerow.federation.floor import USUAL_FLOOR
from hedgerow.federation.job import Action, Demands, VerticalStrategy
from hedgerow.files import PathLike
from hedgerow.models.settings import ModelName, Strategy, checked
from hedgerow.privacy.accountant import Limits
from hedgerow.privacy.limits import Epsilon
from hedgerow.privacy.randomising import Rule, check_rules
from hedgerow.toml import read_toml

Count = Annotated[int, msgspec.Meta(ge=1)]
Quota = Annotated[int, msgspec.Meta(ge=0)]
MIN_SURVIVORS = 3
SEALED_REMEDY = "joint trees would be permitted with --protocol sealed, or with an epsilon."


class Policy(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A site's own rules. The defaults are what a real site enforces with no policy file.

    Parameters
    ----------
    version : int
        Of the file's format.
    actions, models, strategies : tuple of str
        What a job may do, train and use. Vertical protocols count as strategies.
    forbidden_columns : tuple of str
        Columns that no job may use.
    min_sites : int
        The fewest sites in a job. By default three, or two in a vertical job.
    min_leaf : int
        The floor: the fewest rows that any released figure may rest on.
    max_fits, max_vertical_jobs : int
        Quotas of exact horizontal releases and of vertical jobs, over the site's lifetime.
    max_scores_per_person, max_models_per_person : int
        How often one person may be scored in 30 days, and under how many models.
    min_rows_per_parameter : float
        Limits random features, hidden units and formulas' columns, over all jobs. 0 lifts it.
    allow_coordinating_site, allow_dropouts, allow_site_folds : bool
        Consent to a coordinator that is also a site, to going on without a site, and to folds,
        groups, a formula's term and a random intercept that show one site's own figures.
    max_scored_rows : int
        The most rows to score with one model.
    allow_few_trees, allow_few_columns : bool
        Consent to models, and their scores, that are small enough to show this site's values.
    max_column_epsilon, max_row_epsilon : float
        The most that noisy buckets may spend.
    allow_gradient_sampling, allow_class_weights : bool
        The label holder's consent to options that show its partners more of the labels.
    allow_weights : bool
        A partner's consent to weights or an offset in two-party training.
    allow_reasons : bool
        A partner's consent to reason codes. A score with reasons counts as two.
    allow_repeated_ids : bool
        A partner's consent to a label holder with several rows for an id, whose number it learns.
    require_sealed : bool
        Refuse exact joint trees unless their protocol is sealed.
    approve_each_job : bool
        Whether the operator is asked about every job.
    privacy : dict
        The site's budget and limits under differential privacy.
    read : dict
        How the table is written, such as its decimal mark.
    rename, recode, keep : dict
        The site's own changes to its columns' names, its values and its rows.
    randomise : dict
        Columns that are randomised at the source, by name.

    Examples
    --------
    >>> policy = hr.Policy(actions=("train", "evaluate"), min_leaf=50)
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"], policy=policy)
    """

    version: Literal[1] = 1
    actions: tuple[Action, ...] = ("train",)
    models: tuple[ModelName, ...] = get_args(ModelName)
    strategies: tuple[Strategy | VerticalStrategy, ...] = ("joint", "sealed", "two-party")
    forbidden_columns: tuple[str, ...] = ()
    min_sites: Count | None = None
    min_leaf: Count = USUAL_FLOOR
    max_fits: Quota = 200
    max_vertical_jobs: Quota = 20
    max_scores_per_person: Quota = 5
    max_models_per_person: Count = 1
    min_rows_per_parameter: Annotated[float, msgspec.Meta(ge=0)] = 10.0
    allow_coordinating_site: bool = False
    allow_dropouts: bool = False
    allow_site_folds: bool = False
    max_scored_rows: Annotated[int, msgspec.Meta(ge=0)] | None = None
    allow_few_trees: bool = False
    max_column_epsilon: Epsilon = 4.0
    max_row_epsilon: Epsilon | None = None
    allow_few_columns: bool = False
    allow_gradient_sampling: bool = False
    allow_class_weights: bool = False
    allow_weights: bool = False
    allow_reasons: bool = False
    allow_repeated_ids: bool = False
    require_sealed: bool = False
    approve_each_job: bool = False
    privacy: Limits = Limits()
    read: ReadOptions = ReadOptions()
    rename: dict[str, str] = {}
    recode: dict[str, dict[str, str | int | float | bool]] = {}
    keep: dict[str, Condition] = {}
    randomise: dict[str, Rule] = {}

    def __post_init__(self) -> None:
        check_rules(self.randomise)

    @classmethod
    def of(cls, given: "Policy | PathLike | None") -> "Policy":
        """From what a user gave: a policy, its file, or None for the default."""
        if isinstance(given, Policy):
            return given.validated()
        return cls() if given is None else cls.load(given)

    @classmethod
    def load(cls, path: PathLike) -> "Policy":
        try:
            return msgspec.convert(read_toml(path), cls)
        except (ValueError, msgspec.ValidationError) as error:
            raise SettingError(f"The policy in {path} cannot be used: {error}") from None

    def validated(self) -> "Policy":
        """For one built in Python, whose fields nothing has checked."""
        return checked(Policy, msgspec.structs.asdict(self))

    @property
    def preparation(self) -> Preparation:
        return Preparation(self.rename, self.recode, self.keep)

    def check_columns(self, table: Table) -> None:
        """A misspelt forbidden column would protect nothing."""
        renamed = set(map(fold, self.rename))
        for name in self.forbidden_columns:
            if name not in table and fold(name) not in renamed:
                raise SettingError(f"forbidden_columns has {name!r}, but the table does not.")

    def check(
        self,
        demands: Demands,
        invited: Sequence[str],
        roster: Sequence[str],
        coordinating_site: str | None = None,
    ) -> None:
        """`coordinating_site` is another of the invited sites, if its owner also coordinates."""
        forbidden = self._forbidden(demands)
        objections = list(self._objections(demands, forbidden, invited, roster))
        is_pair = demands.is_sealed and len(invited) == 2  # for which min_sites is the consent
        if coordinating_site and not (
            demands.hides_columns or is_pair or self.allow_coordinating_site
        ):
            objections.append(
                f"The coordinator is also the site {coordinating_site!r}, and so knows the sites' "
                "secrets; allow_coordinating_site = true permits that."
            )
        if objections:
            secret = f"It is {forbidden[0]!r}." if forbidden and demands.hides_columns else ""
            raise PolicyError("Its policy refuses the job. " + " ".join(objections), private=secret)

    def _forbidden(self, demands: Demands) -> list[str]:
        forbidden = {fold(name) for name in self.forbidden_columns}
        forbidden |= {fold(new) for old, new in self.rename.items() if fold(old) in forbidden}
        return [name for name in demands.columns if fold(name) in forbidden]

    def _objections(
        self,
        demands: Demands,
        forbidden: Sequence[str],
        invited: Sequence[str],
        roster: Sequence[str],
    ) -> Iterator[str]:
        for asked, setting in [
            (demands.action, "actions"),
            (demands.model, "models"),
            (demands.strategy, "strategies"),
        ]:
            if asked and asked not in getattr(self, setting):
                yield f'It would be permitted by adding "{asked}" to {setting}.'
        if demands.shows_ids and not self.models:
            yield "It would show which ids are common, which adding any to models would permit."
        if forbidden and demands.hides_columns:
            yield "It would use a column in forbidden_columns: ask the site which one to drop."
        else:
            for name in forbidden:
                yield f"Column {name!r} is in forbidden_columns: drop it from the job."
        yield from self.privacy.objections(demands.is_private, demands.person)
        fewest = self.min_sites or (2 if demands.hides_columns else 3)
        if len(invited) < fewest:
            yield f"It has too few sites, which min_sites = {len(invited)} would permit."
        if demands.smallest_leaf is not None and demands.smallest_leaf < self.min_leaf:
            yield (
                f"Leaves must have {self.min_leaf} rows; "
                f"min_leaf = {demands.smallest_leaf} would permit the job's."
            )
        bounds = ("max_column_epsilon", "max_row_epsilon")
        for epsilon, setting in zip(demands.local_epsilons or (), bounds, strict=False):
            if (most := getattr(self, setting)) and epsilon > most:
                yield f"Its {setting} is {most:g}, and the job's buckets would take {epsilon:g}."
        if demands.shows_split_sums and self.require_sealed:
            yield f"It has require_sealed = true: {SEALED_REMEDY}"
        if demands.singles_out_a_site and not self.allow_site_folds:
            yield (
                "Folds by site show one site's own scores, as do a formula's term for the site "
                "and a random intercept; allow_site_folds = true permits them."
            )
        if demands.shows_leaves and not self.allow_few_trees:
            yield (
                "The scores of so few trees show the label holder which rows share a leaf; "
                "allow_few_trees = true permits them."
            )
        if demands.shows_reasons and not self.allow_reasons:
            yield (
                "Reasons tell much more than a score, and can show this site's values; "
                "allow_reasons = true permits them."
            )
        if demands.shows_sizes and not self.allow_few_columns:
            yield (
                "For reasons, the label holder learns the sizes of a sealed model's nodes, and so "
                "many could show it this site's values. Train again, with fewer or shallower "
                "trees or more rows; allow_few_columns = true permits this model."
            )
        if demands.shows_columns and not self.allow_few_columns:
            yield (
                "Scores from so few columns show the label holder this site's values. They "
                "need three, or two for each of three or more classes. In trees, another partner "
                "counts as one column, however many it has; allow_few_columns = true permits fewer."
            )
        elif demands.shows_bins and not self.allow_few_columns:
            yield (
                "The label holder knows this model's leaves, so a score from so few columns shows "
                "it this site's bins. The bins in use need 28 bits of entropy, as in eight "
                "columns of 16 bins, or that for each of three or more classes. Another partner "
                "counts as one column. Reasons show the bins however many there are; "
                "allow_few_columns = true permits either."
            )
        if absent := [name for name in roster if name not in invited]:
            if len(invited) < MIN_SURVIVORS:
                yield f"Going on without a site needs {MIN_SURVIVORS} others, whatever the policy."
            elif not self.allow_dropouts:
                yield f"It goes on without {absent[0]!r}, which allow_dropouts = true would permit."
