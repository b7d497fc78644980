"""Drift at one site: its new table against its training table. Nothing is sent anywhere."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.checks import as_trained
from hedgerow.data.deriving import read_for_prediction
from hedgerow.data.encoding import encode_table
from hedgerow.data.read import read_table
from hedgerow.data.source import declared
from hedgerow.data.study import Study
from hedgerow.data.table import Table
from hedgerow.errors import DataError, SettingError
from hedgerow.models.drift import SCORE, Drift, of_features, stability
from hedgerow.runtime.policy import Policy
from hedgerow.runtime.vertical_model import VerticalModel, load_any

Scores = dict[str, NDArray[Any]]


def drift(
    model: Any,
    X: Any,
    training: Any,
    *,
    site: str | None = None,
    scores: Any = None,
    training_scores: Any = None,
    study: Any = None,
    policy: Any = None,
) -> Drift:
    """The population stability index of the score and of each column, against training.

    Parameters
    ----------
    model : estimator or path
        An ordinary model, a vertical one, or the file of one site's part.
    X, training : table
        One site's new rows, and the rows that it trained on.
    site : str, optional
        For a vertical model: whose tables these are. By default, the label holder's.
    scores, training_scores : table, optional
        For a vertical model: what `predict` gave for each. Without them, only columns are compared.
    study, policy : optional
        The site's, if it derives, renames or recodes columns.

    Examples
    --------
    >>> found = hr.drift("model.json", "york.csv", training="leeds.csv")
    >>> found.indices[0].column
    '(score)'
    """
    model = _at_site(model, site)
    is_part = hasattr(model, "outline")
    if (scores is None) != (training_scores is None) or (scores is not None and not is_part):
        raise SettingError("Give both scores and training scores, and only for a vertical model.")
    rules, study = Policy.of(policy), study and Study.of(study)
    features = rules.preparation.unrenamed(model.features)

    def read(source: Any, which: str) -> Table:
        try:
            source = as_trained(declared(source, rules.read), features)
            table = read_for_prediction(study, source, model.text_columns, rules.preparation)
            encode_table(model.features, table)
        except DataError as error:
            raise DataError(f"In the {which} rows: {error}") from None
        return table

    new, old = read(X, "new"), read(training, "training")
    now: Scores = {}
    if not is_part:
        now, then = (_scores(model.prediction_columns(model.predict(t))) for t in (new, old))
    elif scores is not None:
        now, then = _read_scores(scores), _read_scores(training_scores)
        if now.keys() != then.keys():
            raise DataError("The two tables of scores are not from one model.")
    by_score = [stability(name, values, then[name]) for name, values in now.items()]
    return Drift(new.n_rows, old.n_rows, by_score + of_features(model.features, new, old))


def _at_site(model: Any, site: str | None) -> Any:
    """An ordinary model, or one site's part."""
    if isinstance(model, str | PathLike):
        model = VerticalModel.load(model) if Path(model).is_dir() else load_any(model)
    else:
        model = model._fitted()
    if isinstance(model, VerticalModel):
        return model.part_of(site or model.overview.outline.label_site)
    if site not in (None, getattr(model, "site", None)):
        raise SettingError(f"The model has no part for a site {site!r}.")
    return model


def _read_scores(source: Any) -> Scores:
    table = read_table(source)
    names = [name for name in table.names if name.startswith(("probability_", "prediction"))]
    columns = {name: table[name].values for name in names if table[name].kind == "number"}
    if not (scores := _scores(columns)):
        raise DataError("A table of scores needs the columns that `predict` writes.")
    return scores


def _scores(columns: Scores) -> Scores:
    """The prediction, the positive class's probability, or each of several classes'."""
    names = [name for name in columns if name.startswith("probability_")]
    if len(names) > 2:
        return {f"({name})": columns[name] for name in names}
    last = names[-1] if names else "prediction"
    return {SCORE: columns[last].astype(np.float64)} if last in columns else {}
