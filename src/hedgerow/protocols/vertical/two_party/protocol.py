"""The two-party job: its set-up, its rounds, and resuming. The coordinator only relays."""

import math
import secrets
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from hedgerow.crypto.rlwe import Public
from hedgerow.data.table import Table
from hedgerow.errors import DataError, PolicyError, SettingError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Hooks, Vault
from hedgerow.federation.messages import Message, require
from hedgerow.models.model import Record
from hedgerow.models.rounds import FEW_TREES, EarlyStopping, fit_rounds
from hedgerow.models.settings import AnySettings, BoostingSettings, ForestSettings
from hedgerow.models.trees.newton import GrownTrees, GrowthParams, Penalty, node_values
from hedgerow.models.trees.tree import is_tree
from hedgerow.models.vertical.label_led import (
    SCORE_BITS,
    LabelLedOutline,
    LabelLedOverview,
    TwoParty,
)
from hedgerow.models.vertical.sealed import NodeOwners, TreeRecord, round_size, shape_of
from hedgerow.mpc.histogram import SharedHistograms
from hedgerow.protocols.vertical.alignment import accept_roles
from hedgerow.protocols.vertical.columns import (
    BinnedColumns,
    distinct_columns,
)
from hedgerow.protocols.vertical.label_led import protocol as label_led
from hedgerow.protocols.vertical.label_led.job import LabelLedJob
from hedgerow.protocols.vertical.label_led.link import Link
from hedgerow.protocols.vertical.label_led.training import Finish, Training
from hedgerow.protocols.vertical.labels import Labels, RowSampling, effective
from hedgerow.protocols.vertical.splitting import partner_weights
from hedgerow.protocols.vertical.two_party.candidates import Drawing, OwnCandidates
from hedgerow.protocols.vertical.two_party.gradients import HiddenSample, Plan, shared_scores
from hedgerow.protocols.vertical.two_party.tree import (
    Grower,
    Node,
    Routing,
    leaf_shares,
    route_again,
)

MAX_ROWS = 2_000_000  # beyond it, a word has too few bits for sums of gradients
MAX_NODE_ROWS = 1 << 27  # rows times leaves, which take about 50 bytes of memory each
MAX_LEARNING_RATE = 1  # beyond it, residuals can grow, and their sums could wrap
BITS_PER_LEAF = 25
_ROWS_PER_TREE, _VALIDATION_ROWS_PER_ROUND = 10, 2


class TwoPartyJob(LabelLedJob, kw_only=True, tag="TwoPartySealedJob"):
    settings: AnySettings  # type: ignore[assignment]
    protocol: TwoParty  # type: ignore[assignment]
    limits_leaves: bool = False  # each site fills it in, from its policy

    def __post_init__(self) -> None:
        super().__post_init__()
        settings = self.settings
        if isinstance(settings, BoostingSettings) and settings.learning_rate > MAX_LEARNING_RATE:
            raise SettingError(
                f"Two-party training takes a learning rate of at most {MAX_LEARNING_RATE}."
            )
        if isinstance(settings, BoostingSettings) and settings.l1_regularization:
            # Small leaves would win splits and then be zeroed, which biases the mean score.
            raise SettingError(
                "Two-party splits cannot be ranked under an L1 penalty. Use l2_regularization "
                "(--l2) instead."
            )
        if isinstance(settings, ForestSettings) and settings.criterion in ("entropy", "poisson"):
            raise SettingError(
                f"Two-party trees are split by Gini or squared error, not {settings.criterion!r}. "
                "Squared error serves for counts too, as with --task poisson and no criterion."
            )

    def for_sites(self) -> "TwoPartyJob":
        return replace(self, limits_leaves=False)

    @property
    def shows_weighted_totals(self) -> bool:
        return bool(self.roles.weight or self.roles.offset or self.settings.class_weight)


class Kept(Message):
    """How many trees a site's checkpoint has."""

    n_trees: Annotated[int, Meta(ge=0)]


class Resumed(Message):
    """The finished trees that both sites have."""

    trees: list[NodeOwners]


class NextRound(Message):
    """Whether the label holder goes on, which depends on a validation loss that only it knows."""

    goes_on: bool


def coordinate(job: TwoPartyJob, sites: CoordinatorChannel, hooks: Hooks) -> LabelLedOverview:
    require_two_sites(sites.names)
    return label_led.coordinate(job, sites, hooks)


def serve(
    job: TwoPartyJob, table: Table, coordinator: SiteChannel, vault: Vault
) -> LabelLedOutline:
    require_two_sites(coordinator.names)
    site_roles = accept_roles(job, table, coordinator)
    run = coordinator.receive(label_led.RunName).run
    training = Training(job, site_roles, run, table, coordinator, vault)
    most = min(MAX_ROWS, MAX_NODE_ROWS >> job.settings.max_depth)
    if (n_rows := training.table.n_rows) > most:
        raise DataError(
            f"{n_rows:,} ids match, and two-party training takes {most:,} at a depth of "
            f"{job.settings.max_depth}. Its limit is {MAX_ROWS:,}, at a depth of 6 or less."
        )
    party = Party(job, training)
    if not training.link.is_holder:
        return party.follow()
    overview = party.lead()
    coordinator.send(label_led.Trained(overview))
    return overview.outline


def require_two_sites(names: Sequence[str]) -> None:
    if len(names) != 2:
        raise SettingError(
            f"The protocol 'two-party' is for two sites, and there are {len(names)}. For more, use "
            "'sealed', with a third party as the coordinator, or 'secureboost'."
        )


class Party:
    """Either site's part in training. Making one runs the set-up."""

    def __init__(self, job: TwoPartyJob, training: Training) -> None:
        self._training, self._settings = training, job.settings
        settings, table, link = job.settings, training.table, training.link
        names, holder = training.coordinator.names, training.site_roles.label_holder
        self._sites = holder, 1 - holder  # by party

        # 1. The label holder prepares its labels, and says how large the messages will be.
        labels = self._labels = Labels(job, table, training.coordinator) if link.is_holder else None
        if labels and training.floor.protects_rows:
            _require_rows_for_totals(labels, settings)
        self._state = training.restore()
        engine = self._engine = link.engine()
        plan = self._plan = engine.publish(Plan, lambda: Plan.of(labels))  # type: ignore[arg-type]
        self._round_size = round_size(settings, plan.n_outputs)
        self._scores = shared_scores(engine, plan, table.n_rows, labels, settings)
        self._sampling = RowSampling.of(settings)

        # 2. Each site bins its columns, fills their slots with candidates, and sends RLWE hints.
        floor = training.floor.rows
        weights = labels.floor_weights if labels else partner_weights(job, table, training.floor)
        self._columns = BinnedColumns(
            self._state.features, table, settings.max_bins, floor, weights
        )
        self._columns.report(job, training.coordinator)
        if job.limits_leaves and not labels:
            bits = _entropy(self._columns) * (
                1 if weights is None else weights.mean()
            )  # each id once
            _require_entropy(bits, table.n_rows, settings, self._round_size)
        residuals = labels.values[-1] * (labels.weights > 0) if labels else None
        candidates = OwnCandidates(self._columns, settings.max_bins, residuals)
        public = [training.public_columns[names[site]] for site in self._sites]
        histograms = SharedHistograms(
            engine,
            Public(engine.common_stream().draw(2).tobytes(), table.n_rows),
            [np.full(len(columns), settings.max_bins) for columns in public],
            self._columns.binned,
            candidates.left,
        )
        n_columns = len(public[0]), len(public[1])
        self._drawing = Drawing(engine, candidates, n_columns, settings, plan.is_classifier)
        signs = np.array([sign for _, sign in public[engine.number]], np.int64)
        self._params, most_hessian = self._growth_params(max(floor, settings.min_samples_leaf))
        self._grower = Grower(
            engine,
            candidates,
            self._drawing,
            histograms,
            self._scores.layout,
            self._params,
            signs if job.constraints else None,
            most_hessian,
        )

        # 3. After an interruption, the trees that both have are added to the scores again.
        self._done = self._resume()

    def lead(self) -> LabelLedOverview:
        """The label holder's rounds."""
        engine, training, settings, labels = (
            self._engine,
            self._training,
            self._settings,
            self._labels,
        )
        assert labels and training.overlap

        def grow_round(done: int) -> float | None:
            engine.publish(NextRound, lambda: NextRound(True))
            return self._grow_round(done)

        def save(_done: int, stopping: EarlyStopping) -> None:
            self._state = replace(self._state, stopping=stopping)
            training.save(self._state)

        is_boosting = isinstance(settings, BoostingSettings)
        fitted = fit_rounds(
            grow_round,
            settings.n_estimators,
            progress=training.link.progress,
            start=self._done,
            stopping=self._state.stopping if is_boosting else EarlyStopping(settings.n_estimators),
            patience=getattr(settings, "n_iter_no_change", None),
            min_rounds=FEW_TREES,
            checkpoint=save,
        )
        engine.publish(NextRound, lambda: NextRound(False))
        losses = list(fitted.stopping.losses) or list(self._state.stopping.losses)
        trees = self._state.trees[: fitted.n_kept * self._round_size]
        finish = Finish(secrets.token_hex(8), self._plan.n_outputs, [tree.owners for tree in trees])
        training.link.broadcast(finish)
        summary, metrics = labels.magnitudes, {}
        if losses:
            kept = losses[fitted.n_kept - 1] if is_boosting else losses[-1]
            metrics = {"rows": summary.validation_rows, "loss": kept}
        return LabelLedOverview(
            outline=training.store_part(finish, self._state, labels.label),
            task=summary.problem.task,
            rows=[tree.rows for tree in trees],
            gains=[tree.gains for tree in trees],
            record=Record(summary.rows, summary.validation_rows, losses, metrics),
            ids=training.overlap.ids,
            partner_columns={
                name: len(training.public_columns[name]) for name in training.link.partners
            },
        )

    def follow(self) -> LabelLedOutline:
        """The partner's rounds."""
        link = self._training.link
        while self._engine.publish(NextRound, lambda: NextRound(False)).goes_on:
            require(self._done < self._settings.n_estimators, "more rounds than the job has")
            self._grow_round(self._done)
            self._done += 1
            self._training.save(self._state)
        return self._training.store_part(link.receive(link.holder, Finish), self._state)

    def _grow_round(self, done: int) -> float | None:
        """A round's trees start from the same scores, and its outputs share each sample."""
        engine, scores, n_outputs = self._engine, self._scores, self._plan.n_outputs
        self._drawing.begin_round()
        n_trained = self._labels.magnitudes.rows if self._labels else 0
        gradients = [scores.gradients(output) for output in range(n_outputs)]
        sample, is_sampled = None, self._sampling.share < 1
        for tree in range(self._round_size):
            if (output := tree % n_outputs) == 0 and is_sampled:
                sample = HiddenSample(engine, self._sampling, self._columns.n_rows)
            turn, steps = done + tree // n_outputs, scores.steps[output]
            n_sampled = n_trained * self._sampling.share
            root, routings = self._grower.grow(gradients[output], sample, steps, n_sampled, turn)
            self._keep(root, steps, n_sampled)
            self._add_to_scores(output, root, routings)
        scores.end_round(done + 1)
        is_due = (
            isinstance(self._settings, BoostingSettings) or done + 1 == self._settings.n_estimators
        )
        return scores.validation_loss() if self._plan.validates and is_due else None

    def _add_to_scores(self, output: int, root: Node, routings: list[Routing]) -> None:
        """A forest needs its scores only to validate."""
        if isinstance(self._settings, BoostingSettings) or self._plan.validates:
            n_rows, width = self._columns.n_rows, self._scores.width
            self._scores.add(output, leaf_shares(self._engine, root, routings, n_rows, width))

    def _keep(self, root: Node, steps: Any, n_sampled: float) -> None:
        """Add a tree to this site's state. The label holder sets its leaves from the totals."""
        nodes, state = root.breadth_first(), self._state
        splits = {number: node.split for number, node in enumerate(nodes) if node.split}
        self._state = state = replace(state, splits=(*state.splits, splits))
        if not self._labels:
            return
        owners = [self._sites[node.owner] if node.children else -1 for node in nodes]
        shape, sums = shape_of(owners), np.array([node.totals for node in nodes]) * steps
        self._training.coordinator._observe("own", ("totals", (sums, steps)))
        g, h = sums[:, 0], np.maximum(sums[:, 1] + self._params.penalty.l2, 1e-300)
        fits, gains = (g * self._labels.label.scale) ** 2 / h, np.zeros(len(nodes))
        lefts = shape.left[shape.parents]
        gains[shape.parents] = np.maximum(fits[lefts] + fits[lefts + 1] - fits[shape.parents], 0)
        signs = [np.array([nodes[n].sign for n in level]) for level in shape.levels]
        grown = GrownTrees(shape, signs, gains, sums)
        values = node_values(grown, sums, np.full(len(nodes), np.inf), self._params)[shape.leaves]
        leaves = np.rint(values * self._shrinkage * 2**self._scores.fraction_bits).astype(np.int64)
        for number, leaf in zip(shape.leaves.tolist(), leaves.tolist(), strict=True):
            nodes[number].leaf = leaf
        # Nobody learns a node's count of rows, so its size is its share of the Hessian.
        sizes = np.rint(n_sampled * sums[:, 1] / (sums[0, 1] or 1)).astype(int).clip(1)
        stored = leaves << SCORE_BITS - self._scores.fraction_bits
        record = TreeRecord(owners, stored.tolist(), sizes.tolist(), gains.tolist())
        self._state = replace(state, trees=(*state.trees, record))

    @property
    def _shrinkage(self) -> float:
        if isinstance(settings := self._settings, BoostingSettings):
            return settings.learning_rate / settings.trees_per_round
        return 1 / settings.n_estimators

    def _growth_params(self, min_rows: int) -> tuple[GrowthParams, float]:
        """In the units of the shared scores. With the largest Hessian that a row can have."""
        settings, labels = self._settings, self._labels
        penalty, least, most = Penalty(0.0, 0.0), 0.0, 0.0
        if labels:
            loss, weight = labels.label.loss, labels.magnitudes.mean_weight
            most = weight * labels.magnitudes.heaviest
            if isinstance(settings, BoostingSettings):
                usual = GrowthParams.of(settings, loss, weight)
                penalty, least = usual.penalty, usual.min_hessian
                most *= (loss.max_hessian or 0) if self._plan.has_link else 1
        return GrowthParams(
            settings.max_depth, min_rows, penalty, self._scores.max_step, least
        ), most

    def _resume(self) -> int:
        """Returns the rounds that are done. One site's checkpoint may be a round ahead."""
        engine, state, size = self._engine, self._state, self._round_size
        n_trees = min(len(state.splits), engine.swap(Kept(len(state.splits)), Kept).n_trees)
        trees, done = state.trees[:n_trees], n_trees // size
        shapes = engine.publish(Resumed, lambda: Resumed([tree.owners for tree in trees])).trees
        require(len(shapes) == n_trees == done * size, "the checkpoints do not fit together")
        stopping = EarlyStopping(
            state.stopping.first, state.stopping.losses[: done + 1 - state.stopping.first]
        )
        self._state = replace(state, splits=state.splits[:n_trees], trees=trees, stopping=stopping)
        for number, (sites, splits) in enumerate(zip(shapes, state.splits, strict=False)):
            owners = [self._sites.index(site) if site in (0, 1) else -1 for site in sites]
            own = [node for node, owner in enumerate(owners) if owner == engine.number]
            require(is_tree(owners) and own == sorted(splits), "a finished tree has changed")
            shift = SCORE_BITS - self._scores.fraction_bits
            leaves = [leaf >> shift for leaf in trees[number].leaves] if trees else []
            root, routings = route_again(engine, owners, splits, leaves, self._columns)
            self._add_to_scores(number % self._plan.n_outputs, root, routings)
            if (number + 1) % size == 0:
                self._scores.end_round((number + 1) // size)
        return done


def rehearse(job: TwoPartyJob, link: Link, n_ids: int, n_columns: int) -> None:
    """For a dry run: the guards, at the best that the smaller site's `n_ids` and this site's
    columns could give. Both sites know those numbers, so a verdict shows nothing of any cell."""
    settings, size = job.settings, round_size(job.settings, 1)
    if link.is_holder and link.coordinator.floor.protects_rows:
        _require_rows_for_trees(n_ids, settings.n_estimators * size)
    if job.limits_leaves and not link.is_holder:
        bits = n_ids * n_columns * math.log2(settings.max_bins)
        _require_entropy(bits, n_ids, settings, size, is_public=True)


def _require_rows_for_trees(n_rows: float, n_trees: int) -> None:
    if n_rows < _ROWS_PER_TREE * n_trees:
        raise PolicyError(
            f"Two-party training needs {_ROWS_PER_TREE} effective training rows for each of its "
            f"{n_trees:,} trees, or their totals could show the partner's values. Grow fewer trees."
        )


def _require_rows_for_totals(labels: Labels, settings: AnySettings) -> None:
    """Each tree gives the label holder equations in the partner's bits, as does each round's
    validation loss. The rows must far outnumber the trees."""
    n_trees = settings.n_estimators * round_size(settings, len(labels.label.base))
    _require_rows_for_trees(effective(labels.weights * labels.counted), n_trees)
    rounds, weights = (
        settings.n_estimators if isinstance(settings, BoostingSettings) else 1,
        labels.validation_weights,
    )
    if weights.any() and effective(weights) < _VALIDATION_ROWS_PER_ROUND * rounds:
        raise PolicyError(
            f"Two-party training needs {_VALIDATION_ROWS_PER_ROUND} effective validation rows for "
            f"each of its {rounds:,} rounds. Hold back more rows, or allow fewer rounds."
        )


def _entropy(columns: BinnedColumns) -> float:
    """Of the distinct columns' bins, in bits, added up over the rows."""
    counts = (np.bincount(columns.binned[:, at]) for at in distinct_columns(columns.encoded))
    return sum(float(n[n > 0] @ np.log2(columns.n_rows / n[n > 0])) for n in counts)


def _require_entropy(
    bits: float, n_rows: int, settings: AnySettings, round_size: int, *, is_public: bool = False
) -> None:
    """The partner's guard. Each leaf's totals are equations in its cells, and what they tell of one
    person rises with the leaves for each row, and falls with the entropy of a row's bins."""
    a_tree = min(2**settings.max_depth, n_rows / settings.min_samples_leaf)
    leaves, allowed = a_tree * settings.n_estimators * round_size, bits / BITS_PER_LEAF
    if 0 < allowed < leaves:
        bound = f" A table of its size allows at most {int(allowed):,}." if is_public else ""
        raise PolicyError(
            f"The job could grow {math.ceil(leaves):,} leaves, whose totals would show the label "
            f"holder this site's values.{bound} Grow fewer or shallower trees, bring more rows or "
            "columns, or give this site a policy with allow_few_columns = true.",
            private="" if is_public else f"Its table allows {int(allowed):,} leaves in all.",
        )
