"""Testing a vertical model on the rows that its job left out: a fold, or those of a test column.

For two classes no score is opened. The model's scoring circuit leaves each site a share of every
score, and the other partners pass theirs to the label holder under masks that the first partner
takes off its own. Those two then count each class in bands of scores, with `mpc.bands`. The metrics
come from the counts. For any other label, this is joint prediction, under its consent and quotas.
"""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.structs import replace
from numpy.typing import NDArray

from hedgerow.crypto.keys import derive
from hedgerow.crypto.keystream import Keystream
from hedgerow.data.roles import Fold, Named, named_roles
from hedgerow.data.table import Table
from hedgerow.errors import DataError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.floor import Floor
from hedgerow.federation.job import Demands, Hooks, Vault
from hedgerow.federation.messages import Array, Message, expect, require
from hedgerow.models.losses import Loss
from hedgerow.models.validation import validate
from hedgerow.models.validation_tables import Figure, Validation
from hedgerow.models.vertical.linear import LinearPart
from hedgerow.mpc import bands as gates
from hedgerow.mpc.bands import N_BANDS
from hedgerow.mpc.engine import DealerEngine, SiteEngine
from hedgerow.mpc.rings import Words, batches, words
from hedgerow.mpc.two_party import LEADER, TwoPartyEngine
from hedgerow.protocols.scoring import label_led, regression, sealed
from hedgerow.protocols.scoring.joint import Evaluation, JointScoringJob
from hedgerow.protocols.scoring.session import Circuit
from hedgerow.protocols.vertical.alignment import find_common_rows, match_rows, remember_rows
from hedgerow.protocols.vertical.columns import OwnColumns, privately
from hedgerow.protocols.vertical.job import VerticalJob
from hedgerow.protocols.vertical.label_led.link import Link, relay
from hedgerow.protocols.vertical.label_led.matching import intersect
from hedgerow.protocols.vertical.labels import require_variety
from hedgerow.protocols.vertical.splitting import counted_rows, divide, run_lengths

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
Kind = Literal["sealed", "label-led", "linear"]
KINDS: dict[Kind, tuple[type[JointScoringJob], Any]] = {
    "sealed": (sealed.SealedScoringJob, sealed),
    "label-led": (label_led.LabelLedScoringJob, label_led),
    "linear": (regression.LinearScoringJob, regression),
}
_TERM_BITS, _LARGEST_TERM = 20, 30  # of a site's term in a regression's log-odds
_VARIANCE_BITS, _OPENED_BITS = 40, 12  # of the AUCs' own variances, as a unit for their gap's


class HeldOutJob(JointScoringJob, kw_only=True):
    kind: Kind
    is_binary: bool
    test_fold: Fold | UnsetType = UNSET  # if not, the model has a test column
    wants_lift: bool = False  # over the label holder's own model

    @property
    def scoring(self) -> JointScoringJob:
        fields = {name: getattr(self, name) for name in JointScoringJob.__struct_fields__}
        return KINDS[self.kind][0](**fields)

    @property
    def named(self) -> Named:
        test = self.part.outline.roles.test if self.part and self.part.label else None
        return super().named + named_roles(validation=test)

    def at_site(self, vault: Vault) -> Self:
        part = self.scoring.at_site(vault).part
        require(self.form == "metrics" and not self.reasons, "a test gives only metrics")
        require(self.test_fold or part.outline.roles.test, "no rows were left out")
        return replace(self, part=part)

    def demands(self, columns: Sequence[str]) -> Demands:
        scoring = self.scoring.demands(columns)
        if not self.is_binary:
            return scoring
        return Demands("train", scoring.columns, scoring.model, scoring.strategy)


class MaskedScores(Message):
    shares: Array


class Tested(Message):
    validation: Validation


def coordinate(job: HeldOutJob, sites: CoordinatorChannel, hooks: Hooks) -> Validation:
    outline = job.outline
    if not job.is_binary:
        KINDS[job.kind][1].coordinate(job.scoring, sites, hooks)
        return sites.hear(outline.label_site, Tested).validation
    job.check_sites(sites.names)
    if not getattr(outline, "protocol", None):
        n_rows = match_rows(sites, sites.floor).rows
        if job.kind == "sealed":
            _evaluated(sealed.SealedCircuit(DealerEngine(sites, outline.sites), outline), n_rows)
    return relay(sites, outline.label_site, hooks, Tested).validation


def serve(job: HeldOutJob, table: Table, coordinator: SiteChannel, vault: Vault) -> None:
    part, outline, floor = job.part, job.part.outline, coordinator.floor
    job.check_sites(coordinator.names)
    require(part.site == coordinator.name, "this site has another site's part")
    training = VerticalJob(
        id_columns=job.id_columns,
        roles=outline.roles,
        settings=None,
        label_site=outline.label_site,
        test_fold=job.test_fold,
    )
    if part.label:
        require(job.is_binary == (part.label.target.task == "binary"), "the task is another")
        if job.wants_lift and part.features and not part.own:
            raise DataError("It could not train on its own columns. Its log says why.")
        table = divide(training, table, coordinator)[1] or table
    if not job.is_binary:
        KINDS[job.kind][1].serve(job.scoring, table, coordinator, vault)
        if part.label and (result := vault.get(job.result_name, Evaluation)):
            figures = [Figure(metric=name, estimate=x) for name, x in result.metrics.items()]
            vault.discard(job.result_name)
            coordinator.send(Tested(Validation(figures)))
        return

    link, ids = Link(coordinator, outline.label_site), training.ids(table, coordinator.name)
    is_alone = getattr(outline, "protocol", None)
    rows = intersect(link, ids, floor)[0] if is_alone else find_common_rows(coordinator, ids, floor)
    remember_rows(training, table := table.take(rows), vault)
    flags = np.zeros((table.n_rows, 3), bool)  # counted, negative, positive
    if part.label:
        labels, counted = part.label.target.labels(table), counted_rows(training, table, floor)
        flags = np.column_stack([counted, labels == 0, labels == 1])
        if floor.binds:
            where = " in the test rows"
            require_variety(floor, part.label.target, labels, counted.astype(float), where)
    shares, n_bits = _shared_scores(job, link, table)
    if (pair := _between_two(link, shares)) is None:
        return
    test = BandedTest(link.engine(), pair, n_bits, flags, floor)
    sizes, lift = run_lengths(ids.firsts[rows]), []
    if job.wants_lift:
        lift = test.lift(part.own.predict(table)[:, 1] if part.own else np.zeros(len(rows)), sizes)
    if part.label:
        found = test.validation(part.label.loss)
        # Nobody knows a customer's bands, so intervals allow for its rows being all alike.
        figures = [_widened(figure, sizes @ sizes / sizes.sum()) for figure in found.figures]
        coordinator.send(Tested(replace(found, figures=figures + lift)))


def _evaluated(circuit: Circuit, n_rows: int) -> list[NDArray[Any]]:
    return [circuit.evaluate(rows) for rows in batches(n_rows, circuit.batch_rows)]


def _shared_scores(job: HeldOutJob, link: Link, table: Table) -> tuple[Words, int]:
    """This site's share of each row's score, and its bits after the point."""
    part, outline = job.part, job.part.outline
    if isinstance(part, LinearPart):
        with privately():
            terms = np.clip(part.scores(table)[0], -_LARGEST_TERM, _LARGEST_TERM)
        return words(np.rint(terms * 2**_TERM_BITS)), _TERM_BITS
    circuit: Circuit
    if job.kind == "sealed":
        engine = SiteEngine(link.coordinator, outline.sites)
        circuit = sealed.SealedCircuit(engine, outline, part, OwnColumns(part.features, table))
    else:
        circuit = label_led.score_circuit(link, part, table)
    found = np.hstack(_evaluated(circuit, table.n_rows)).ravel()
    shares = found if len(found) else np.zeros(table.n_rows, np.uint64)  # a helper has none
    own = part.label.base[0] + part.label.offsets(table) if part.label else 0
    return shares + words(np.rint(own * 2**outline.score_bits)), outline.score_bits


def _between_two(link: Link, shares: Words) -> Words | None:
    """The same scores, shared by the label holder and the first partner. Others get None."""
    channel, n_rows, (first, *others) = link.coordinator, len(shares), link.partners

    def mask(peer: str) -> Words:
        return Keystream(derive(channel.pair_secret(peer), "held-out scores")).draw(n_rows)

    if channel.name in others:
        link.send(link.holder, MaskedScores(shares + mask(first)))
        return None
    for other in others:
        if link.is_holder:
            shares += expect(link.receive(other, MaskedScores).shares, np.uint64, n_rows)
        else:
            shares -= mask(other)
    return shares


class BandedTest:
    """Both parties run it. Only the label holder has the `flags`, and gets figures."""

    def __init__(
        self,
        engine: TwoPartyEngine,
        scores: Words,
        n_bits: int,
        flags: NDArray[np.bool_],
        floor: Floor,
    ) -> None:
        self._engine, self._classes = engine, flags[:, 2].astype(np.int64)
        bands = gates.Bands(engine, scores, n_bits)
        sums, least = (
            gates.band_sums(engine, bands.numbers, flags),
            floor.rows if floor.binds else 1,
        )
        self._counts, means = gates.open_merged(engine, sums, least, len(flags))
        self._bands, self._scores = bands.numbers, bands.scores(means)

    def validation(self, loss: Loss) -> Validation:
        """Of rows that each have their band's score."""
        labels = np.tile([0.0, 1.0], N_BANDS).repeat(self._counts.ravel())
        return validate(loss, labels, self._scores.repeat(self._counts.sum(axis=1))[None])

    def lift(self, own_scores: Floats, sizes: NDArray[np.intp]) -> list[Figure]:
        """DeLong's paired variance is a sum of squares over customers, of their rows' influences on
        the joint AUC less those on the own. The first follow from the rows' shared bands."""
        engine, classes, firsts = self._engine, self._classes, np.cumsum(sizes) - sizes
        places = np.unique(own_scores, return_inverse=True)[1]
        by_place = np.bincount(2 * places + classes, minlength=2 * places.max() + 2).reshape(-1, 2)
        (auc, joint), (own_auc, influences) = _auc(self._counts), _auc(by_place)
        own = influences[classes, places]
        own_variance = float(np.sum(np.add.reduceat(own, firsts) ** 2))
        unit = (float((joint**2 * self._counts.T).sum()) + own_variance or 1) / 2**_VARIANCE_BITS
        lasts = np.r_[np.flatnonzero(self._counts.any(axis=1)), N_BANDS - 1]
        tables = np.rint(joint[:, lasts[lasts.searchsorted(range(N_BANDS))]] / unit**0.5)
        gaps = gates.terms_in_bands(engine, self._bands, tables.astype(np.int64), classes)
        gaps -= engine.constant(words(np.rint(own / unit**0.5)))
        dropped = _VARIANCE_BITS - _OPENED_BITS
        total = gates.sum_of_squares(engine, np.add.reduceat(gaps, firsts))
        opened = gates.truncated(engine, total, dropped), 64 - dropped, LEADER, "variance of lift"
        variance = (engine.reveal_each(opened)[0][0] + 1) * 2**dropped * unit
        return [
            Figure.of("own_auc", own_auc, own_variance),
            Figure.of("lift", auc - own_auc, variance),
        ]


def _auc(counts: Indices) -> tuple[float, Floats]:
    """From (bands, 2) counts in order of score: the AUC, and the (2, bands) influence on it of a
    negative or a positive in each band."""
    totals = np.maximum(counts.sum(axis=0), 2)[:, None]
    negatives, positives = (np.cumsum(counts, axis=0) - counts / 2).T / totals  # below each band
    auc = float(negatives @ counts[:, 1] / totals[1, 0])
    return auc, (np.stack([1 - positives, negatives]) - auc) / np.sqrt(totals * (totals - 1))


def _widened(figure: Figure, effect: float) -> Figure:
    if not figure.standard_error:
        return figure
    return Figure.of(figure.metric, figure.estimate, figure.standard_error**2 * effect)
