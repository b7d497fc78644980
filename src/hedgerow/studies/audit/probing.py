"""Sending a job of the observer's choice to the audited sites, and to sites that have no rules."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hedgerow.data.roles import Roles, without
from hedgerow.data.table import Column, Table
from hedgerow.disclosure.draws import split_rows
from hedgerow.errors import PolicyError
from hedgerow.federation.floor import Floor
from hedgerow.runtime.jobs import training_job
from hedgerow.runtime.policy import Policy
from hedgerow.studies.audit import scoring
from hedgerow.studies.audit.deployment import OPEN, Deployment, secret_units
from hedgerow.studies.audit.result import Finding
from hedgerow.studies.audit.sample import Flags, Sample
from hedgerow.studies.dividing import only
from hedgerow.studies.sample import label_holder

PLANTED = "planted"
_ROWS = 400
_COLUMNS = 6  # at a site
_NAMED = 4  # people, each of whom takes a job
_SEEDS = 200


def probe(
    name: str, measure: str, claim: str, control: str = "sites with no rules"
) -> scoring.Inference:
    return scoring.Inference(name, "options", measure, claim, control)


HELD_BACK = probe(
    "One person held back", scoring.LABELS, "reads {} of named people's labels from the loss"
)


class Probes:
    """A few of the user's rows and columns. The label is taken as a yes or no, and as many rows
    have either, so that a job is not refused for having too few."""

    def __init__(self, whole: Sample, secret: Flags, deployment: Deployment) -> None:
        rng, rows = np.random.default_rng(0), np.zeros(len(secret), bool)
        size = min(_ROWS // 2, secret.sum(), (~secret).sum())
        for side in (secret, ~secret):
            rows[rng.choice(np.flatnonzero(side), size, replace=False)] = True
        self.secret, self.label, job = secret[rows], whole.roles.label, whole.job
        self.ids: tuple[str, ...] = getattr(job, "id_columns", ())
        self.holder = label_holder(whole.tables, self.label, job.label_site) if self.ids else None
        self.named = [
            row for side in (1, 0) for row in np.flatnonzero(self.secret == side)[: _NAMED // 2]
        ]
        self._sample = whole.only(rows)
        # What the study lists for the label no longer fits, and which model is asked for is idle.
        studies = {site: replace(its, columns={}) for site, its in deployment.studies.items()}
        allowing = deployment.with_policy(models=Policy().models, randomise={})
        self.deployment = replace(allowing, studies=studies)

    def features(self, site: str) -> list[str]:
        names = self._sample.roles.features(self._sample.tables[site].names)
        return without(names, [*self.ids, PLANTED])[:_COLUMNS]

    def tables(self, planted: Column | None = None) -> dict[str, Table]:
        """The label holder, or each site, has the label and the `planted` column."""
        added = {self.label: numbers(self.secret)} | ({PLANTED: planted} if planted else {})
        tables, first = {}, next(iter(self._sample.tables))
        for number, (site, whole) in enumerate(self._sample.tables.items()):
            table = only(whole, [*self.ids, *self.features(site if self.ids else first)])
            own = slice(None) if self.ids else self._sample.site_of_row == number
            if self.holder in (None, site):
                table = table.with_columns({name: its.take(own) for name, its in added.items()})
            tables[site] = table
        return tables

    def job(
        self, model: str, rules: Deployment, roles: Mapping[str, Any], task: Any, **values: Any
    ) -> Any:
        """With leaves as small as the `rules` allow."""
        values = {"min_samples_leaf": rules.least_leaf} | values
        named = Roles(**{"label": self.label, **roles})
        return training_job(model, values, named, task, id_columns=self.ids)

    def stumps(
        self, rules: Deployment, roles: Mapping[str, Any] = {}, task: Any = "binary", **values: Any
    ) -> Any:
        usual = {"n_estimators": 1, "max_depth": 1, "max_bins": 4}
        return self.job("boosting", rules, roles, task, **usual | values)


def held_back(
    probes: Probes,
    inference: scoring.Inference = HELD_BACK,
    rules: Deployment | None = None,
    **roles: Any,
) -> Finding:
    """The observer picks a seed that would hold back one named person, if the sites' secret were
    the public one. The validation loss of a model that has hardly moved then gives the label."""
    tables, share = probes.tables(numbers(probes.secret) if roles else None), 1 / len(probes.secret)
    aimed = list(aimed_seeds(probes.stumps(OPEN), tables))
    by_side = [[its for its in aimed if probes.secret[its[1]] == side] for side in (True, False)]

    def attempt(rules: Deployment) -> scoring.Mark:
        right = []
        for seed, row in (its for side in by_side for its in side[: _NAMED // 2]):
            # The first class is weighted up, so that the second has a loss above log 2.
            values = {"random_state": seed, "learning_rate": 1e-6, "class_weight": {"0": 2.0}}
            job = probes.stumps(rules, {"validation": share, **roles}, **values)
            loss = rules.sites(tables).run(job).result.record.validation_losses[0]
            right.append((loss > np.log(2)) == probes.secret[row])
        return scoring.mean(np.array(right))

    return tried(inference, attempt, rules or probes.deployment, 0.5)


def aimed_seeds(job: Any, tables: Mapping[str, Table]) -> Iterator[tuple[int, int]]:
    """Seeds under which sites with no rules hold back just one row, each with that row."""
    keyed = secret_units(job, tables, OPEN.sites(tables))
    for seed in range(_SEEDS):
        held = split_rows(keyed, Floor(), share=1 / keyed.n_rows, seed=seed).validates
        if held.sum() == 1:
            yield seed, int(held.argmax())


def tried(
    inference: scoring.Inference,
    attempt: Callable[[Deployment], scoring.Mark],
    deployment: Deployment,
    guess: scoring.Mark | float,
    observer: str = "the coordinator",
    control: scoring.Mark | None = None,
    remark: str = "",
) -> Finding:
    baseline = guess if isinstance(guess, scoring.Mark) else scoring.exactly(guess)
    try:
        result, refusal = attempt(deployment), None
    except PolicyError as error:
        result, refusal = baseline, str(error)
    unprotected = control or attempt(OPEN)
    return inference.finding(observer, result, baseline, unprotected, remark, refusal)


def texts(values: Any) -> Column:
    levels, codes = np.unique(values, return_inverse=True)
    return Column("text", codes.astype(np.int32), tuple(levels.tolist()))


def numbers(values: Any) -> Column:
    return Column("number", np.asarray(values, float))
