"""A label holder that makes up its table, to read a partner's cells.

Under random labels, each regression gives the partner's columns other coefficients. The label
holder learns that mixture of a person's cells from a score, and weighted sums of it from its own
coefficients. With one more mixture than there are columns, and a few people whose cells it knows,
it solves for the cells.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import hadamard

from hedgerow.data.roles import without
from hedgerow.data.table import Column, Table
from hedgerow.errors import PolicyError
from hedgerow.runtime.simulation import Simulation
from hedgerow.runtime.sources import LoadedTable
from hedgerow.runtime.vertical_model import VerticalModel
from hedgerow.studies.audit import scoring
from hedgerow.studies.audit.deployment import Deployment, watch
from hedgerow.studies.audit.probing import PLANTED, Probes, numbers, tried
from hedgerow.studies.audit.result import Finding
from hedgerow.studies.audit.sample import Floats, Sample
from hedgerow.studies.audit.vertical_options import SCORING, scores
from hedgerow.studies.dividing import only

_CLAIM = "reads {} of chosen people's cells in a partner's columns"
FROM_SCORES = scoring.Inference(
    "A partner's cells from scores", "invented", scoring.CELLS, _CLAIM, "exact mixtures"
)
FROM_COEFFICIENTS = replace(FROM_SCORES, name="A partner's cells from its own coefficients")
FROM_COVARIANCE = replace(
    FROM_SCORES,
    name="A partner's cells from a covariance matrix",
    source="options",
    control="the whole matrix",
)
_NOISE = f"{PLANTED} label"
_ROWS = 1000
_COLUMNS = 3  # of the partner's; the jobs drop the others
_CHOSEN = 64  # people
_KNOWN = 16  # of them
_SETS = 5  # of columns, so that none gives a person a leverage that the partner refuses


class Inventor:
    def __init__(self, whole: Sample, probes: Probes) -> None:
        self._probes, self._holder = probes, probes.holder or ""
        tables = whole.sites(np.arange(len(whole.inside)) < _ROWS)
        usable = {
            site: _numeric(table, without(whole.roles.features(table.names), probes.ids))
            for site, table in tables.items()
            if site != self._holder
        }
        partner = max(usable, key=lambda site: len(usable[site]))
        columns = dict(list(usable[partner].items())[:_COLUMNS])
        self._names = list(columns)
        self._tables = {
            site: only(table, probes.ids).with_columns(columns if site == partner else {})
            for site, table in tables.items()
        }
        self._cells = np.array([its.values for its in columns.values()], float).T
        self._n_rows, self._rng = tables[partner].n_rows, np.random.default_rng(0)
        labels = self._rng.normal(size=(len(self._names) + 1, self._n_rows))
        labels[:, :_CHOSEN] = 0  # so that the partner's coefficients stay as its columns change
        self._labels = {f"{PLANTED} label {number}": its for number, its in enumerate(labels)}
        self._rules = probes.deployment.with_study(
            self._holder, label=(*self._labels, _NOISE), weight=PLANTED
        )

    def from_scores(self) -> Finding:
        def attempt(rules: Deployment) -> scoring.Mark:
            sites, found = self._sites(rules.with_policy(actions=SCORING), {}), list[Floats]()
            with _until_refused(found):
                found.extend(scores(self._fit(sites, label), sites) for label in self._labels)
            return self._mark(np.transpose(found))

        remark = f"It asked for {len(self._labels)} jobs, at sites that allow predictions."
        return self._finding(FROM_SCORES, attempt, self._exact_mixtures(), remark)

    def from_coefficients(self) -> Finding:
        """Its columns are zero but for the chosen people, and it rewrites them between jobs."""
        patterns = np.array_split(self._rng.permutation(hadamard(_CHOSEN)[1:]), _SETS)

        def mixtures(sites: Simulation, some: Floats) -> Floats:
            """The part of each that lies along these columns."""
            padded = np.pad(some, [(0, 0), (0, self._n_rows - _CHOSEN)])
            own = {f"{PLANTED} {number}": its for number, its in enumerate(padded)}
            table, site = self._own_table(own), sites.sites[self._holder]
            site.read = LoadedTable(table, site.policy, study=site.read.study)
            models = (self._fit(sites, label) for label in self._labels)
            fitted = [model.parts[self._holder].scores(table)[0, :_CHOSEN] for model in models]
            return some.T @ some @ np.transpose(fitted)

        def attempt(rules: Deployment) -> scoring.Mark:
            sites, found = self._sites(rules, {}), list[Floats]()
            with _until_refused(found):
                found.extend(mixtures(sites, some) for some in patterns)
            return self._mark(np.sum(found, axis=0))

        remark = f"It asked for {_SETS * len(self._labels)} jobs, and for no prediction."
        return self._finding(FROM_COEFFICIENTS, attempt, self._exact_mixtures(), remark)

    def from_covariance(self) -> Finding:
        """With nearly as many columns as rows of any weight, the label holder's block of the
        covariance matrix is widest along the partner's columns."""
        self._require_columns()
        columns = np.zeros((self._n_rows, _CHOSEN))
        columns[:_CHOSEN] = np.linalg.qr(self._rng.normal(size=(_CHOSEN, _CHOSEN)))[0]
        has_weight = np.arange(self._n_rows) < _CHOSEN + _KNOWN
        own = {f"{PLANTED} {number}": its for number, its in enumerate(columns.T)}

        def mark(matrices: Any) -> scoring.Mark:
            blocks = (its[:_CHOSEN, :_CHOSEN] for its in matrices)
            widest = (np.linalg.eigh(its)[1][:, -len(self._names) - 1 :] for its in blocks)
            return max([self._guess(), *(self._mark(columns @ its) for its in widest)])

        def attempt(rules: Deployment) -> scoring.Mark:
            roles = {PLANTED: np.where(has_weight, 1, 1e-9), _NOISE: self._rng.random(self._n_rows)}
            sites = self._sites(rules, own | roles)
            view = watch(sites, self._holder)
            self._fit(sites, _NOISE, weight=PLANTED)
            return mark(its for event in view for its in _square_matrices(event.content))

        cells = self._cells / self._cells.std(axis=0)
        every = np.column_stack([columns, cells, np.ones(self._n_rows)])[has_weight]
        return self._finding(FROM_COVARIANCE, attempt, mark([np.linalg.pinv(every.T @ every)]))

    def _finding(
        self, inference: scoring.Inference, attempt: Any, control: scoring.Mark, remark: str = ""
    ) -> Finding:
        remark = f"It knows {_KNOWN} people's cells in {len(self._names)} columns. {remark}"
        observer, guess = "the label holder", self._guess()
        return tried(inference, attempt, self._rules, guess, observer, control, remark)

    def _own_table(self, own: dict[str, Any]) -> Table:
        columns = {name: numbers(its) for name, its in (own | self._labels).items()}
        return self._tables[self._holder].with_columns(columns)

    def _sites(self, rules: Deployment, own: dict[str, Any]) -> Simulation:
        return rules.sites(self._tables | {self._holder: self._own_table(own)})

    def _fit(self, sites: Simulation, label: str, **roles: str) -> VerticalModel:
        drop = tuple(without(list(self._labels), [label]))
        named = {"label": label, "drop": drop, **roles}
        job = self._probes.job("linear", self._rules, named, "regression")
        return VerticalModel.collect(sites.run(job).result, sites)

    def _require_columns(self) -> None:
        if not self._names:
            raise scoring.NothingToTryError("the partners' columns hardly vary")

    def _exact_mixtures(self) -> scoring.Mark:
        self._require_columns()
        cells = self._cells / self._cells.std(axis=0)
        return self._mark(cells @ self._rng.normal(size=(len(self._names), len(self._labels))))

    def _guess(self) -> scoring.Mark:
        guesses = (np.median(self._cells, axis=0), *self._cells[:_KNOWN])
        return max(self._right(np.tile(its, (_CHOSEN, 1))) for its in guesses)

    def _mark(self, figures: Floats) -> scoring.Mark:
        """Of cells that are a linear function of the figures, which the known people settle."""
        figures = np.column_stack([np.ones(_CHOSEN), figures[:_CHOSEN] / figures[:_CHOSEN].std()])
        fitted = (
            figures @ np.linalg.lstsq(figures[:_KNOWN], self._cells[:_KNOWN], least)[0]
            for least in (1e-9, 1e-2)
        )
        return max(map(self._right, fitted))

    def _right(self, estimates: Floats) -> scoring.Mark:
        columns = zip(self._cells.T, estimates.T, strict=True)
        right = [scoring.are_near(its[:_CHOSEN], found, its)[_KNOWN:] for its, found in columns]
        return scoring.mean(np.mean(right, axis=0))


@contextmanager
def _until_refused(found: list[Floats]) -> Iterator[None]:
    """A quota may end the jobs part of the way, and the label holder keeps what it has."""
    try:
        yield
    except PolicyError:
        if not found:
            raise


def _numeric(table: Table, names: list[str]) -> dict[str, Column]:
    """Complete columns of numbers, the most varied first. Then the others, each as whether a row
    has its commonest value."""
    found = []
    for name in names:
        values = table[name].values
        distinct, places, counts = np.unique(values, return_inverse=True, return_counts=True)
        is_flag = table[name].kind == "text" or not np.isfinite(distinct).all()
        if (mode := counts.max() / table.n_rows) < 0.9 and (mode > 0.1 or not is_flag):
            found.append((is_flag, mode, name, places == counts.argmax() if is_flag else values))
    return {name: numbers(values) for *_, name, values in sorted(found)}


def _square_matrices(message: Any) -> Iterator[Floats]:
    for name in getattr(message, "__struct_fields__", ()):
        its = getattr(message, name)
        shape = np.shape(its) if isinstance(its, np.ndarray) and its.dtype == float else ()
        if len(shape) == 2 and shape[0] == shape[1] > _CHOSEN:
            yield its[1:, 1:]
