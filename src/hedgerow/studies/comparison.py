"""A comparison from first to last: each site alone, the pool, and every variant, on one test."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from msgspec.structs import replace

from hedgerow.data.table import Table
from hedgerow.errors import ConnectionLostError, DataError, HedgerowError
from hedgerow.models.fitted import AnyModel
from hedgerow.models.model import Model
from hedgerow.models.settings import BoostingSettings
from hedgerow.models.target import Target, WantedTask
from hedgerow.protocols.horizontal.parametric import ClassicalJob
from hedgerow.protocols.vertical.job import VerticalJob
from hedgerow.runtime.checkpoint import Checkpoint
from hedgerow.runtime.coordinator import Run
from hedgerow.runtime.registry import TrainingJob
from hedgerow.runtime.simulation import Simulation, warm_up
from hedgerow.runtime.vertical_model import VerticalModel
from hedgerow.studies import bootstrap
from hedgerow.studies.bootstrap import Bootstrap, Floats, Interval, Resampled
from hedgerow.studies.results import Comparison, Cost, Outcome, SiteAnswer, site_verdict
from hedgerow.studies.sample import Sample, people
from hedgerow.studies.variants import Plan, TrainingRequest, Variant, assumed_privacy, privacy_notes

Progress = Callable[[int, int], None]
_POOLED, _ALONE = Variant("pooled"), Variant("alone")
_CURVE_POINTS = 20
_LEAST_TIME_LIMIT, _TIME_FACTOR = 60, 10  # seconds, and times as long as the chosen variant
_PACE_SHARE = 0.05  # of the limit: how long a job's pace is watched before it is believed


@dataclass(frozen=True)
class _Scored:
    predicted: Floats
    overall: Resampled | None
    by_site: dict[str, Resampled | None]


def run_comparison(
    request: TrainingRequest, sample: Sample, plan: Plan, progress: Progress | None = None
) -> Comparison:
    is_vertical = bool(sample.id_columns)
    variants = plan.variants_of(request, sample)
    request.check(variants, sample, request.task)
    job = request.job(_POOLED, sample, request.task, {})
    if isinstance(job, ClassicalJob) and job.formula:  # which gives no score to a row with a blank
        sample = sample.with_complete_test(job.roles.features(sample.test.names))
    n_steps = 1 + len(sample.test_rows) + len(variants)
    steps = iter(range(1, n_steps + 1))

    def step() -> None:
        if progress:
            progress(next(steps), n_steps)

    warm_up(vertical=is_vertical)  # so that no variant's time includes loading the kernels
    comparer = _Comparer(request, sample, plan)
    step()
    model, run = comparer.train(variants[0])  # if this fails, there is nothing to compare
    joined = comparer.score(model)
    outcomes = [comparer.outcome(variants[0], model, joined, run)]
    step()
    answers, gains = [], []
    for site in sample.test_rows:
        answer, gain = comparer.answer(site, joined)
        answers.append(answer)
        gains += [gain] if gain else []
        step()
    time_limit = plan.time_limit or max(_LEAST_TIME_LIMIT, _TIME_FACTOR * run.seconds)
    for variant in variants[1:]:
        outcome = comparer.attempt(variant, time_limit)
        last = outcomes[-1]
        if outcome.problem and (last.method, last.problem) == (outcome.method, outcome.problem):
            outcomes[-1] = replace(last, title=Variant(last.method).title, epsilon=None)
        else:
            outcomes.append(outcome)
        step()

    is_private = any(outcome.method == "private" and outcome.score for outcome in outcomes)
    return Comparison(
        label=comparer.target.name,
        task=comparer.target.task,
        metric=comparer.metric,
        person=sample.roles.person,
        is_vertical=is_vertical,
        site_names=list(sample.sites),
        training_rows=sample.pooled.n_rows,
        test_rows=sample.test.n_rows,
        bandwidth=plan.bandwidth,
        latency=plan.latency,
        sites=answers,
        mean_gain=Resampled.mean(gains).interval() if len(gains) > 1 else None,
        pooled=comparer.pooled_outcome,
        variants=outcomes,
        calibration=bootstrap.calibration(comparer.target, comparer.labels, joined.predicted),
        notes=[*plan.notes(sample), *(privacy_notes(comparer.assumed) if is_private else ())],
        model=model,
    )


class _Comparer:
    """Making it trains the pooled model, which settles the task and the classes for all."""

    def __init__(self, request: TrainingRequest, sample: Sample, plan: Plan) -> None:
        self._request, self._sample, self._plan = request, sample, plan
        job = request.job(_POOLED, sample, request.task, {})
        model, _ = TimedSimulation({"pooled": sample.pooled}).train(job)
        assert model.target
        self.target: Target = model.target
        self._task: WantedTask = "classification" if self.target.classes else self.target.task
        self.metric = bootstrap.metric_for(self.target, plan.metric)
        self.labels = self.target.labels(sample.test)

        units = people(sample.test, sample.roles.person)
        self._overall, *by_site = (
            Bootstrap(self.metric, self.labels, units, rows, plan.seed, model.loss)
            for rows in (np.arange(len(units)), *sample.test_rows.values())
        )
        self._by_site = dict(zip(sample.test_rows, by_site, strict=True))
        if not self._overall.has_enough:
            raise DataError(
                f"The test rows have fewer than {bootstrap.MIN_UNITS} people of a class, or with "
                "an event, so no interval would be honest. Give more data, or test on more of it."
            )
        self._pooled = self.score(model)
        self.pooled_outcome = self.outcome(_POOLED, model, self._pooled)

    @cached_property
    def assumed(self) -> dict[str, Any]:
        return assumed_privacy(self._request.values, self._sample, self.target)

    def train(self, variant: Variant, time_limit: float = float("inf")) -> tuple[AnyModel, Run]:
        privacy = self.assumed if variant.method == "private" else {}
        job = self._request.job(variant, self._sample, self._task, privacy)
        names = list(self._sample.sites)
        order = np.random.default_rng([self._plan.seed, 3]).permutation(len(names))
        leaving = [names[place] for place in order[: variant.n_leaving]]
        return TimedSimulation(self._sample.sites, leaving, time_limit).train(job)

    def attempt(self, variant: Variant, time_limit: float) -> Outcome:
        try:
            model, run = self.train(variant, time_limit)
            # A short job may end before all have left.
            as_run = Variant(variant.method, variant.epsilon, len(run.bytes_from) - len(run.sites))
            return self.outcome(as_run, model, self.score(model), run)
        except HedgerowError as error:
            return _described(variant, problem=error.public)  # a report is passed on

    def score(self, model: AnyModel, only_site: str | None = None) -> _Scored:
        predicted = bootstrap.predictions(model, self.target, self._sample.test)
        overall = self._overall.draws(predicted)
        if len(self._by_site) == 1:
            return _Scored(predicted, overall, dict.fromkeys(self._by_site, overall))
        sites = self._by_site if only_site is None else [only_site]
        by_site = {site: self._by_site[site].draws(predicted) for site in sites}
        return _Scored(predicted, overall, by_site)

    def outcome(
        self, variant: Variant, model: AnyModel, scored: _Scored, run: Run | None = None
    ) -> Outcome:
        return _described(
            variant,
            left=[name for name in self._sample.sites if run and name not in run.sites],
            score=_interval(scored.overall),
            by_site={site: _interval(draws) for site, draws in scored.by_site.items()},
            gain_over_pooled=_interval(self._gain(scored.overall, self._pooled.overall)),
            equals_pooled=np.array_equal(scored.predicted, self._pooled.predicted),
            cost=run and self._cost(run),
            curve=[] if variant.method in ("alone", "private") else self._curve(model),
        )

    def answer(self, site: str, joined: _Scored) -> tuple[SiteAnswer, Resampled | None]:
        """With the site's gain from joining, if it can be told."""
        n_rows = self._sample.sites[site].n_rows
        gain = gain_overall = None
        try:
            model = self._train_alone(site)
            own = self.score(model, site)
        except HedgerowError as error:
            alone = _described(_ALONE, problem=error.public)
        else:
            alone = self.outcome(_ALONE, model, own)
            gain = self._gain(joined.by_site[site], own.by_site[site])
            gain_overall = self._gain(joined.overall, own.overall)
        together = _interval(joined.by_site[site])
        verdict, sentence = site_verdict(alone, n_rows, together, _interval(gain), self.metric)
        answer = SiteAnswer(
            site=site,
            training_rows=n_rows,
            test_rows=len(self._sample.test_rows[site]),
            verdict=verdict,
            sentence=sentence,
            alone=replace(alone, title=f"{site} alone"),
            joined=together,
            gain=_interval(gain),
            gain_overall=_interval(gain_overall),
        )
        return answer, gain

    def _train_alone(self, site: str) -> AnyModel:
        """A site that has no rows to hold back can still train, on all that it has."""
        sample, table = self._sample, self._sample.alone(site)

        def train(request: TrainingRequest, sample: Sample) -> AnyModel:
            return TimedSimulation({site: table}).train(
                request.job(_ALONE, sample, self._task, {})
            )[0]

        request = self._request.at_site(table, self.target)
        try:
            return train(request, sample)
        except DataError:
            if sample.roles.validation is None:
                raise
            return train(request.without_early_stopping(), sample.without_validation())

    def _gain(self, draws: Resampled | None, other: Resampled | None) -> Resampled | None:
        return draws.gain_over(other, self.metric) if draws and other else None

    def _cost(self, run: Run) -> Cost:
        carried = run.bytes_from.total() + run.bytes_to.total()  # all by the coordinator's link
        waiting = run.rounds * self._plan.latency / 1e3 + 8 * carried / (self._plan.bandwidth * 1e6)
        by_site = dict(run.bytes_from), dict(run.bytes_to)
        return Cost(run.seconds, run.rounds, run.bytes_sent, run.seconds + waiting, *by_site)

    def _curve(self, model: AnyModel) -> list[tuple[int, float]]:
        if not (isinstance(model, Model) and isinstance(model.settings, BoostingSettings)):
            return []
        stops = np.unique(np.linspace(1, model.n_rounds, _CURVE_POINTS).astype(int)).tolist()
        return [
            (
                n,
                self._overall.value(
                    bootstrap.predictions(model, self.target, self._sample.test, n)
                ),
            )
            for n in stops
            if 0 < n <= model.n_rounds
        ]


def _described(variant: Variant, **figures: Any) -> Outcome:
    return Outcome(title=variant.title, method=variant.method, epsilon=variant.epsilon, **figures)


def _interval(draws: Resampled | None) -> Interval | None:
    return draws.interval() if draws else None


class TimedSimulation(Simulation):
    """Runs a job within a time limit. The sites in `leaving` go for good, one by one, at even
    intervals through it."""

    def __init__(
        self,
        tables: Mapping[str, Table],
        leaving: Sequence[str] = (),
        time_limit: float = float("inf"),
    ) -> None:
        super().__init__(tables)
        self._leaving, self._time_limit = leaving, time_limit
        self._n_gone = 0
        self._began = time.perf_counter()
        self._first_step: tuple[int, float] | None = None

    def train(self, job: TrainingJob) -> tuple[AnyModel, Run]:
        """A vertical model is opened, since all its parts are the user's own."""
        run = self.run(job, progress=self._watch)
        if self._leaving and not self._n_gone:
            raise HedgerowError("It finished before any site could leave.")
        if isinstance(job, VerticalJob):
            return VerticalModel.collect(run.result, self).open(), run
        return run.result, run

    def recover(self, lost: ConnectionLostError, checkpoint: Checkpoint) -> None:
        if lost.party not in self._leaving:
            raise lost
        if not checkpoint.has_state:
            raise HedgerowError("It cannot go on without a site, and would wait for it.")
        checkpoint.sites = [name for name in checkpoint.sites if name != lost.party]

    def _watch(self, done: int, total: int) -> None:
        if done >= total:
            return
        self._keep_time(done, total)
        if done / total >= (self._n_gone + 1) / (len(self._leaving) + 1):
            self._n_gone += 1
            raise ConnectionLostError(self._leaving[self._n_gone - 1], "A site has left.")

    def _keep_time(self, done: int, total: int) -> None:
        elapsed = time.perf_counter() - self._began
        self._first_step = self._first_step or ((done, elapsed) if done else None)
        first, then = self._first_step or (done, elapsed)
        expected = elapsed
        if done > first and elapsed - then > _PACE_SHARE * self._time_limit:
            expected += (elapsed - then) / (done - first) * (total - done)
        if expected > self._time_limit:
            raise HedgerowError(
                f"It was stopped at step {done:,} of {total:,}, on course to pass the time limit "
                f"of {self._time_limit:,.4g} s. Raise the limit, or train a smaller model."
            )
