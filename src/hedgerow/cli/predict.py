"""`hedgerow predict`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from hedgerow.cli import options
from hedgerow.cli.display import count, note
from hedgerow.cli.parsing import with_groups
from hedgerow.errors import DataError, MissingColumnError, SettingError
from hedgerow.outputs import PREDICTIONS

if TYPE_CHECKING:
    from hedgerow.data.table import Table
    from hedgerow.models.fitted import AnyModel


@with_groups(without=["site_column", "allow_dropouts"])
def predict(
    model_file: options.ModelFile,
    where: options.Sites,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="CSV, or Parquet if it ends so.")
    ] = None,
    horizon: Annotated[
        list[float] | None,
        Option(metavar="TIME", help="For Cox: add the chance of no event by then. Repeatable."),
    ] = None,
) -> None:
    """Write a prediction for each row, in the order given."""
    if model_file.is_dir():
        from hedgerow.cli import vertical
        from hedgerow.runtime.vertical_model import VerticalModel

        options.refuse_unless("a Cox model", horizon=horizon)
        vertical.predict(VerticalModel.load(model_file), where, out)
        return
    replace(where, dask=None, study=None, policy=None).refuse_unless("a vertical model")
    if not where.files or not out:
        needed = {"the file of rows to predict for": where.files, "--out": out}
        raise SettingError(
            f"Give {', and '.join(name for name, given in needed.items() if not given)}."
        )
    options.check_output(out, [model_file, *where.inputs], PREDICTIONS)
    _predict_here(model_file, where, out, horizon or [])


def _checked_predictions(model: "AnyModel", unchecked: list[str], table: "Table") -> Any:
    from hedgerow.data.checks import checked

    return model.predict(checked(model.features, table, unchecked))


def _predict_here(model_file: Path, where: options.Sites, out: Path, horizons: list[float]) -> None:
    import numpy as np

    from hedgerow.data.checks import as_trained
    from hedgerow.data.deriving import read_for_prediction
    from hedgerow.data.source import declared
    from hedgerow.data.write import write_table
    from hedgerow.models.fitted import load_model
    from hedgerow.models.glm.results import horizon_columns
    from hedgerow.runtime.cluster.connection import Cluster
    from hedgerow.runtime.cluster.table import predict_on
    from hedgerow.runtime.policy import Policy

    study, policy = where.load_study(), Policy.load(where.policy) if where.policy else Policy()
    model, cluster = load_model(model_file), None if where.dask is None else Cluster(where.dask)
    if cluster and (study or where.policy):
        option = "--study" if study else "--policy"
        raise SettingError(f"Predicting with {option} does not go with --dask. Leave one out.")
    parts, preparation = [], policy.preparation
    predict = partial(_checked_predictions, model, study.names("unchecked") if study else [])
    for file in where.files or ():
        source = declared(where.read.of(file), policy.read)
        source = as_trained(source, preparation.unrenamed(model.features))
        if cluster:
            parts.append(predict_on(cluster, source, predict, model.text_columns))
            continue
        try:
            table = read_for_prediction(study, source, model.text_columns, preparation)
            parts.append(predict(table))
        except DataError as error:
            is_absent = not study and isinstance(error, MissingColumnError)
            hint = " If a study derives it, give --study." * is_absent
            raise DataError(f"{file}: {error}{hint}") from None
    predictions = np.concatenate(parts)
    chances = horizon_columns(model, predictions, horizons)
    write_table(out, model.prediction_columns(predictions) | chances)
    note(f"Wrote {count(len(predictions), 'prediction')} to {out}.")
