"""From a request's rows to its answer, which has the columns of `predict`."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import cache, partial
from time import monotonic
from typing import Any, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from hedgerow.data import checks
from hedgerow.data.deriving import read_for_prediction
from hedgerow.data.ids import canonical_ids
from hedgerow.data.read import Written
from hedgerow.data.source import IdName, ReadOptions, Source, declared
from hedgerow.data.study import Study
from hedgerow.data.table import Column, Kind, Table, text_column
from hedgerow.errors import DataError, SettingError
from hedgerow.federation.wire import public_reason
from hedgerow.models.contributions import Explainer, check_reasons, gathered
from hedgerow.models.fitted import AnyModel
from hedgerow.models.glm.results import horizon_columns
from hedgerow.models.vertical.sealed import Label
from hedgerow.protocols.scoring.joint import Values
from hedgerow.protocols.scoring.online import MAX_ID_LETTERS, Flags
from hedgerow.protocols.scoring.online_circuits import MAX_ROWS, Floats, OnlineCircuit, Prepared
from hedgerow.runtime.policy import Policy
from hedgerow.runtime.serving.holder import Holder, Request, UnavailableError
from hedgerow.runtime.serving.tally import Tally

Columns = dict[str, NDArray[Any]]
Rows = Sequence[Mapping[str, Any]]
_IF_RIGHT = "If the rows are right, start the service with a study that has `unchecked = [...]`."


class Answer(TypedDict, total=False):
    predictions: list[dict[str, Any]]
    warnings: list[str]


class RowReader:
    """Reads a request as `predict` reads a file, and apart from any other request."""

    def __init__(
        self, model: Any, ids: Sequence[str], study: Study | None, policy: Policy, read: ReadOptions
    ) -> None:
        self.features, self.ids, self._study = model.features, ids, study
        self._texts = [*map(IdName, ids), *model.text_columns]
        self._preparation = policy.preparation
        unrenamed = self._preparation.unrenamed(self.features)
        self._like = Source(checks.as_trained(declared(None, read.over(policy.read)), unrenamed))

    def __call__(self, rows: Rows) -> tuple[Table, list[str]]:
        """The table, and doubts about its values."""
        if not 1 <= len(rows) <= MAX_ROWS:
            raise DataError(f"A request has 1 to {MAX_ROWS:,} rows, and this has {len(rows):,}.")
        if not all(isinstance(row, Mapping) for row in rows):
            raise DataError("Give each row as a dict of its columns.")
        for number, row in enumerate(rows, 1):
            if odd := row.keys() ^ rows[0].keys():
                raise DataError(
                    f"Rows 1 and {number} differ in the column {min(odd)!r}. Give every row the "
                    "same columns, with null for a blank."
                )
        table = self.table({name: Written(row[name] for row in rows) for name in rows[0]})
        findings = checks.against_model(self.features, table)
        refusals, doubts = checks.split_findings(
            findings, self._study.unchecked if self._study else ()
        )
        if refusals:
            raise checks.refusal(refusals, _IF_RIGHT)
        return table, [f"{doubt.sentence} {doubt.example}".strip() for doubt in doubts]

    def table(self, source: Any) -> Table:
        return read_for_prediction(
            self._study, self._like.of(source), self._texts, self._preparation
        )


class Service:
    """A model that scores rows on request, until it is closed. `hedgerow.serve` makes one.

    Attributes
    ----------
    url : str or None
        Where it answers over HTTP, if it does.

    Examples
    --------
    >>> with hr.serve("model.json") as service:
    ...     service.health()["status"]
    'ok'
    """

    def __init__(self, reader: RowReader, n_reasons: int, timeout: float) -> None:
        self.url: str | None = None
        self.reader, self.n_reasons, self.timeout = reader, n_reasons, timeout
        self.closing = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Answer the requests that are waiting, end the partners' job, and stop listening."""
        self.closing.close()

    def score(self, rows: Rows, reasons: int | None = None) -> list[dict[str, Any]]:
        """Each row's prediction, with the columns of `hedgerow predict`. Threads may share it.

        Parameters
        ----------
        rows : list of dict
            With the model's columns. For a vertical model, the id and the label holder's own.
        reasons : int, optional
            How many to give. By default, as many as the service was started with.

        Raises
        ------
        DataError
            If the rows do not suit the model.
        PolicyError
            If they would pass one of a partner's caps.
        UnavailableError
            If a partner is down, or does not answer in time.
        """
        future = self.submit(rows, reasons)
        try:
            answer = future.result(self.timeout)
        except TimeoutError:
            future.cancel()
            raise self.too_slow() from None
        for doubt in answer.get("warnings", ()):
            warnings.warn(doubt, stacklevel=2)
        return answer["predictions"]

    def health(self) -> dict[str, Any]:
        """`status` is "ok" if a request could be answered now, and otherwise "unavailable"."""
        return {"status": "ok"}

    def too_slow(self) -> UnavailableError:
        """The error for a request that has had its time."""
        return UnavailableError(f"The partners gave no answer within {self.timeout:g} s.")

    def submit(self, rows: Rows, reasons: int | None = None) -> Future[Answer]:
        """`score`, without waiting for the partners.

        Parameters
        ----------
        rows, reasons
            As for `score`.
        """
        if n_reasons := self.n_reasons if reasons is None else reasons:
            check_reasons(n_reasons)
        table, doubts = self.reader(rows)

        def answer(columns: Columns, more: Sequence[str] = ()) -> Answer:
            cells = ([None if x != x else x for x in own.tolist()] for own in columns.values())
            rows = [dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True)]
            said = [*doubts, *more]
            return Answer(predictions=rows, warnings=said) if said else Answer(predictions=rows)

        return self._submit(table, n_reasons, answer)

    def _submit(
        self, table: Table, n_reasons: int, answer: Callable[..., Answer]
    ) -> Future[Answer]:
        raise NotImplementedError


def _warm_up(model: AnyModel, explainer: Callable[[], Explainer] | None) -> None:
    """Load or compile the kernels now, while nobody is waiting."""
    explain, ones = explainer and explainer(), np.ones(checks.MIN_WARNING_ROWS)
    kinds: dict[str, Kind] = {
        f.name: "date" if f.kind == "date" else "number" for f in model.features
    }
    table = Table({name: Column(kind, ones) for name, kind in kinds.items()}, len(ones))
    list(checks.against_model(model.features, table))
    with suppress(DataError):  # such as for an offset, which the table lacks
        model.predict(table)
        if explain:
            explain(table)


class LocalService(Service):
    """For an ordinary model."""

    def __init__(
        self,
        model: AnyModel,
        background: Sequence[Table],
        horizons: list[float],
        tally: Tally,
        *common: Any,
    ) -> None:
        super().__init__(*common)
        self._model, self._horizons = model, horizons
        self._explainer = cache(partial(Explainer, model, *background))
        horizon_columns(model, np.empty(0), horizons)  # these two refuse now, and not a request
        _warm_up(model, self._explainer if self.n_reasons else None)
        self._tally = self.closing.enter_context(tally)

    def _submit(
        self, table: Table, n_reasons: int, answer: Callable[..., Answer]
    ) -> Future[Answer]:
        predicted = self._model.predict(table)
        columns = self._model.prediction_columns(predicted)
        columns |= horizon_columns(self._model, predicted, self._horizons)
        columns |= self._explainer()(table).reasons(n_reasons) if n_reasons else {}
        try:
            self._tally.add(requests=1, rows=table.n_rows)
        except DataError as error:
            raise UnavailableError(error.public) from None
        future: Future[Answer] = Future()
        future.set_result(answer(columns))
        return future


class JointService(Service):
    def __init__(self, circuit: OnlineCircuit, holder: Holder, *common: Any) -> None:
        super().__init__(*common)
        self._circuit, self.holder = circuit, holder
        self._own_explainer = cache(partial(Explainer, circuit.part.own))
        canonical_ids(Table({"id": text_column(["1"])}), ["id"])
        if own := circuit.part.own:
            _warm_up(own, self._own_explainer if self.n_reasons else None)

    def health(self) -> dict[str, Any]:
        fault, since = self.holder.fault, self.holder.busy_since
        if since is not None and monotonic() - since > self.timeout:
            fault = self.too_slow()
        if fault:
            return {"status": "unavailable", "error": public_reason(fault)}
        stale = [
            f"Site {site!r} answers from an earlier table, since its new file cannot be used."
            for site in self.holder.stale_sites
        ]
        return {"status": "ok"} | ({"warnings": stale} if stale else {})

    def _submit(
        self, table: Table, n_reasons: int, answer: Callable[..., Answer]
    ) -> Future[Answer]:
        if n_reasons and not self._circuit.has_reasons:
            raise SettingError(
                "Partners consent to reasons when the service starts. Start it with --reasons "
                "(in Python, reasons=)."
            )
        ids = canonical_ids(table, self.reader.ids).text()
        if max(map(len, ids)) > MAX_ID_LETTERS:
            raise DataError(f"An id may have {MAX_ID_LETTERS:,} characters at most.")
        label = self._circuit.part.label  # a bad offset must stop it before a partner counts it
        offsets = label.offsets(table) if isinstance(label, Label) else np.zeros(table.n_rows)

        def finish(found: Flags, totals: Prepared, warnings: list[str]) -> Answer:
            return answer(self._columns(table, offsets, n_reasons, found, totals), warnings)

        request = Request(ids, self._circuit.prepare(table), bool(n_reasons), finish)
        self.holder.submit(request)
        return request.future

    def _columns(
        self, table: Table, offsets: Floats, n_reasons: int, found: Flags, totals: Prepared
    ) -> Columns:
        circuit, label, own = self._circuit, self._circuit.part.label, self._circuit.part.own
        rows, pieces = table if found.all() else table.take(found), []
        scores = np.empty((label.loss.n_outputs, 0))
        if found.any():
            scores = circuit.scores(totals) + offsets[found]
        if found.any() and n_reasons:
            pieces.append((np.flatnonzero(found), circuit.contributions(totals, scores, rows)))
        predicted = label.loss.predict(scores)
        values = np.full((table.n_rows, *predicted.shape[1:]), np.nan)
        values[found], own_rows = predicted, np.flatnonzero(~found & bool(own))
        if len(own_rows):
            values[own_rows] = own.predict(rest := table.take(own_rows))
            pieces += [(own_rows, self._own_explainer()(rest))] if n_reasons else []
        explained = gathered(table.n_rows, len(scores), pieces) if n_reasons else None
        texts = {name: table[name].as_text() for name in self.reader.ids}
        ids = {name: np.array([*t.levels, None], object)[t.values] for name, t in texts.items()}
        return ids | Values(values, own_rows, explained).columns(circuit.part, n_reasons)
