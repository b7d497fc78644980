"""A session of sealed training: set-up, checkpoints and the model's parts.

The coordinator says when each round begins and when training ends. `Ensemble` is what all the
parties then run.
"""

import secrets
from typing import Annotated

import msgspec
import numpy as np

from hedgerow.crypto.keystream import KEY_BYTES, fresh_key
from hedgerow.crypto.rlwe import Public
from hedgerow.data.table import Table
from hedgerow.errors import DataError, ProtocolError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Hooks, Vault
from hedgerow.federation.messages import Message, Token, require
from hedgerow.models.model import Record
from hedgerow.models.rounds import FEW_TREES, EarlyStopping, fit_rounds
from hedgerow.models.settings import BoostingSettings
from hedgerow.models.vertical.sealed import (
    EnsembleStructure,
    EnsembleSummary,
    Part,
    TreeRecord,
    part_name,
    round_size,
)
from hedgerow.mpc.engine import DEALER, DealerEngine, SiteEngine
from hedgerow.mpc.rings import Words, words
from hedgerow.protocols.vertical import alignment
from hedgerow.protocols.vertical.columns import BinnedColumns, choose_features
from hedgerow.protocols.vertical.job import (
    MAX_ROWS,
    SealedCheckpoint,
    SealedJob,
    check_rows,
    checkpoint_name,
    must_start_again,
    table_checksum,
)
from hedgerow.protocols.vertical.labels import Labels, Magnitudes, Problem
from hedgerow.protocols.vertical.points import count_stumps
from hedgerow.protocols.vertical.sealed.ensemble import Ensemble
from hedgerow.protocols.vertical.sealed.party import Party, SiteInputs
from hedgerow.protocols.vertical.sealed.tree import SealedTree
from hedgerow.protocols.vertical.splitting import partner_weights

Count = Annotated[int, msgspec.Meta(ge=0)]


class Begin(Message):
    run: Token  # the same in every attempt, and the name of the sites' checkpoints
    seed: Annotated[bytes, msgspec.Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]  # for RLWE


class Recalled(Message):
    n_trees: Count  # in a site's checkpoint


class Resume(Message):
    problem: Problem
    n_trees: Count


class Round(Message):
    grows: bool  # if not, only the validation loss is wanted


class Finish(Message):
    name: Token
    n_trees: Count


class Progress(msgspec.Struct, frozen=True):
    """The coordinator's checkpoint."""

    run: str
    trees: tuple[TreeRecord, ...]
    stopping: EarlyStopping = msgspec.field(name="judge")


def coordinate(job: SealedJob, sites: CoordinatorChannel, hooks: Hooks) -> EnsembleSummary:
    if hooks.roster_shrank:
        raise DataError("A vertical job cannot go on without a site's columns.")
    job.check_sites(sites.names)
    settings = job.settings
    saved = hooks.restore(Progress) or Progress(secrets.token_hex(8), (), EarlyStopping())
    run, trees = saved.run, () if must_start_again(job, hooks) else saved.trees

    # 1. Agree on roles and rows, and on the rounds that every party has stored.
    roles = alignment.assign_roles(job, sites)
    overlap = alignment.match_rows(sites, sites.floor)
    check_rows(overlap.rows)
    seed = fresh_key()
    sites.broadcast(Begin(run, seed))
    recalled = min(message.n_trees for message in sites.gather(Recalled).values())
    magnitudes = sites.hear(sites.names[roles.label_holder], Magnitudes)
    problem, size = magnitudes.problem, round_size(settings, magnitudes.problem.n_outputs)
    done = min(recalled, len(trees)) // size
    sites.broadcast(Resume(problem, done * size))

    # 2. Add those rounds to the scores again.
    party = Party(DealerEngine(sites), job, roles, problem, overlap.rows, magnitudes)
    ensemble = Ensemble(party, Public(seed, party.n_rows))
    for record in trees[: done * size]:
        ensemble.replay(SealedTree(record.owners), record)

    # 3. Grow the rest. Each round brings the validation loss of the one before it.
    def grow_round(number: int) -> float | None:
        sites.broadcast(Round(grows=True))
        return ensemble.grow_round(number)

    def final_loss(number: int) -> float | None:
        if not problem.validates:
            return None
        sites.broadcast(Round(grows=False))
        return ensemble.validation_loss(number)

    def checkpoint(_done: int, stopping: EarlyStopping) -> None:
        hooks.save(Progress(run, tuple(ensemble.records), stopping))

    patience, stopping = None, EarlyStopping(settings.n_estimators)  # a forest is judged whole
    if isinstance(settings, BoostingSettings):
        patience = settings.n_iter_no_change
        stopping = EarlyStopping(1, saved.stopping.losses[: max(done - 1, 0)])
    checkpoint(done, stopping)
    _, n_kept, stopping = fit_rounds(
        grow_round,
        settings.n_estimators,
        progress=hooks.progress,
        start=done,
        stopping=stopping,
        patience=patience,
        min_rounds=FEW_TREES,
        checkpoint=checkpoint,
        final_loss=final_loss,
    )

    # 4. Deal the kept trees' leaves.
    finish = Finish(secrets.token_hex(8), n_kept * size)
    sites.broadcast(finish)
    structure, _ = _share_model(party, ensemble, finish)
    kept, losses, metrics = ensemble.records[: finish.n_trees], stopping.losses, {}
    if losses:
        metrics = {"rows": magnitudes.validation_rows, "loss": losses[n_kept - stopping.first]}
    return EnsembleSummary(
        outline=structure,
        task=problem.task,
        rows=[tree.rows for tree in kept],
        gains=[tree.gains for tree in kept],
        record=Record(magnitudes.rows, magnitudes.validation_rows, list(losses), metrics),
        ids=overlap.ids,
    )


def serve(
    job: SealedJob, table: Table, coordinator: SiteChannel, vault: Vault
) -> EnsembleStructure:
    job.check_sites(coordinator.names)
    require(not job.part or job.part.site == coordinator.name, "this site has another site's part")
    settings, floor = job.settings, coordinator.floor

    # 1. Agree on roles and rows, and on the rounds that every party has stored.
    roles = alignment.accept_roles(job, table, coordinator)
    kinds = alignment.feature_kinds(job, table, coordinator.name)
    holds_label = alignment.holds_label(job, table, coordinator.name)
    used = [*job.id_columns, *kinds, *(job.roles.special if holds_label else ())]
    ids = job.ids(table, coordinator.name)
    table = table.take(alignment.find_common_rows(coordinator, ids, floor))
    require(0 < table.n_rows <= MAX_ROWS, "there are no common rows, or too many")
    alignment.remember_rows(job, table, vault)
    count_stumps(job, table, vault)
    labels = Labels(job, table, coordinator) if holds_label else None

    begin = coordinator.receive(Begin)
    checkpoint, checksum = checkpoint_name(begin.run), table_checksum(table, used)
    saved, n_bins = SealedCheckpoint.recall(vault, begin.run, checksum), settings.max_bins
    earlier = saved or job.part
    features = earlier.features if earlier else choose_features(table, kinds, n_bins, floor.rows)
    weights = labels.floor_weights if labels else partner_weights(job, table, floor)
    columns = BinnedColumns(features, table, n_bins, floor.rows, weights)
    trees = list(map(SealedTree, saved.trees, saved.splits)) if saved else []
    coordinator.send(Recalled(len(trees)))
    if labels:
        coordinator.send(labels.magnitudes)
    resume = coordinator.receive(Resume)
    problem, size = resume.problem, round_size(settings, resume.problem.n_outputs)
    is_same = not job.outline or job.outline.n_outputs == problem.n_outputs
    require(is_same, "the outputs were changed")
    require(not labels or problem == labels.magnitudes.problem, "the problem was changed")
    require(resume.n_trees <= len(trees) and not resume.n_trees % size, "no such trees")
    if resume.n_trees < len(trees):  # trees that are served again may have other labels
        vault.releases.starts_afresh()
    del trees[resume.n_trees :]

    def save(trees: list[SealedTree]) -> None:
        owners, splits = [tree.owners for tree in trees], [tree.splits for tree in trees]
        vault.put(checkpoint, SealedCheckpoint(checksum, features, owners, splits))

    save(trees)  # or a later attempt could take a dropped tree for its successor

    # 2. Add those rounds to the scores again.
    inputs = SiteInputs(columns, table.units, labels)
    party = Party(SiteEngine(coordinator), job, roles, problem, table.n_rows, inputs)
    ensemble = Ensemble(party, Public(begin.seed, party.n_rows))
    columns.report(job, coordinator)
    for tree in trees:
        ensemble.replay(tree)

    # 3. Grow the rest.
    for number in range(resume.n_trees // size, settings.n_estimators + 2):
        order = coordinator.receive(Round, Finish)
        if isinstance(order, Finish):
            break
        assert isinstance(order, Round)
        require(number < settings.n_estimators or not order.grows, "there are too many rounds")
        (ensemble.grow_round if order.grows else ensemble.validation_loss)(number)
        save(ensemble.trees)
    else:
        raise ProtocolError("The coordinator asked for more rounds than the job has.")

    # 4. Keep this site's splits, and its shares of the leaves.
    least = 1 if isinstance(settings, BoostingSettings) else settings.n_estimators * size
    has_trees = least <= order.n_trees <= len(ensemble.trees) and not order.n_trees % size
    require(has_trees, "no such trees")
    require(vault.get(part_name(order.name), Part) is None, "another model has that name")
    structure, leaf_shares = _share_model(party, ensemble, order)
    splits = [tree.splits for tree in ensemble.trees[: order.n_trees]]
    part = Part(
        outline=structure,
        site=coordinator.name,
        features=features,
        splits=splits,
        leaf_shares=[shares.tolist() for shares in leaf_shares],
        label=labels.label if labels else None,
        n_varying=columns.n_varying(splits),
        distinct=columns.varying(splits),
        training_bits=round(columns.entropy(splits) * table.n_rows),
    )
    vault.put(part_name(order.name), part)
    vault.discard(checkpoint)
    return structure


def _share_model(
    party: Party, ensemble: Ensemble, finish: Finish
) -> tuple[EnsembleStructure, list[Words]]:
    """The kept trees' public structure, and this party's shares of each one's leaves."""
    trees = [tree.owners for tree in ensemble.trees[: finish.n_trees]]
    n_leaves = [owners.count(-1) for owners in trees]
    values = [leaf for record in ensemble.records[: finish.n_trees] for leaf in record.leaves]
    shares = party.engine.input(DEALER, (sum(n_leaves),), lambda: words(values))
    structure = EnsembleStructure(
        name=finish.name,
        sites=party.engine.names,
        label_holder=party.holder,
        id_columns=party.job.id_columns,
        roles=party.job.roles,
        settings=party.job.settings,
        n_outputs=party.problem.n_outputs,
        score_bits=party.problem.score_bits,
        trees=trees,
    )
    return structure, np.split(shares, np.cumsum(n_leaves)[:-1])
