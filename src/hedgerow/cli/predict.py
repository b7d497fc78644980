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

_FEWEST_BACKGROUND_ROWS = 100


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
    reasons: Annotated[
        int | None,
        Option(metavar="N", help="Add the N columns that raise each score most, and by how much."),
    ] = None,
    background: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Rows for reasons to compare with. [default: the training rows or, for a site's "
            "copy of trees, the rows to predict for]",
        ),
    ] = None,
) -> None:
    """Write a prediction for each row, in the order given."""
    if reasons is None:
        options.refuse_unless("--reasons", background=background)
    if model_file.is_dir():
        from hedgerow.cli import vertical
        from hedgerow.runtime.vertical_model import VerticalModel

        options.refuse_unless("a Cox model", horizon=horizon)
        options.refuse_unless("a horizontal model", background=background)
        vertical.predict(VerticalModel.load(model_file), where, out, reasons)
        return
    replace(where, dask=None, study=None, policy=None).refuse_unless("a vertical model")
    if not where.files or not out:
        needed = {"the file of rows to predict for": where.files, "--out": out}
        raise SettingError(
            f"Give {', and '.join(name for name, given in needed.items() if not given)}."
        )
    options.check_output(out, [model_file, background, *where.inputs], PREDICTIONS)
    _predict_here(model_file, where, out, horizon or [], reasons, background)


def _checked_predictions(model: "AnyModel", unchecked: list[str], table: "Table") -> Any:
    from hedgerow.data.checks import checked

    return model.predict(checked(model.features, table, unchecked))


def _predict_here(
    model_file: Path,
    where: options.Sites,
    out: Path,
    horizons: list[float],
    reasons: int | None,
    background: Path | None,
) -> None:
    import numpy as np

    from hedgerow.data.checks import as_trained, checked
    from hedgerow.data.deriving import read_for_prediction
    from hedgerow.data.source import declared
    from hedgerow.data.write import write_table
    from hedgerow.models.contributions import check_reasons
    from hedgerow.models.fitted import load_model
    from hedgerow.models.glm.results import horizon_columns
    from hedgerow.runtime.cluster.connection import Cluster
    from hedgerow.runtime.cluster.table import predict_on
    from hedgerow.runtime.policy import Policy

    study, policy = where.load_study(), Policy.of(where.policy)
    model, cluster = load_model(model_file), None if where.dask is None else Cluster(where.dask)
    if reasons is not None:
        check_reasons(reasons)
    if cluster and (study or where.policy or reasons):
        option = "--study" if study else "--policy" if where.policy else "--reasons"
        raise SettingError(f"Predicting with {option} does not go with --dask. Leave one out.")
    preparation, unchecked = policy.preparation, study.names("unchecked") if study else []
    tables: list[Table] = []  # kept only for reasons

    def predict(file: Path) -> Any:
        source = declared(where.read.of(file), policy.read)
        source = as_trained(source, preparation.unrenamed(model.features))
        if cluster:
            on_table = partial(_checked_predictions, model, unchecked)
            return predict_on(cluster, source, on_table, model.text_columns)
        try:
            table = read_for_prediction(study, source, model.text_columns, preparation)
            table = checked(model.features, table, unchecked)
            tables.extend([table] if reasons else [])
            return model.predict(table)
        except DataError as error:
            is_absent = not study and isinstance(error, MissingColumnError)
            hint = " If a study derives it, give --study." * is_absent
            raise DataError(f"{file}: {error}{hint}") from None

    predictions = np.concatenate([predict(file) for file in where.files or ()])
    columns = model.prediction_columns(predictions) | horizon_columns(model, predictions, horizons)
    if background:
        predict(background)  # which reads and checks it likewise
    if reasons:
        compared = [tables.pop()] if background else []
        columns |= _reason_columns(model, tables, compared, reasons)
    write_table(out, columns)
    note(f"Wrote {count(len(predictions), 'prediction')} to {out}.")


def _reason_columns(
    model: "AnyModel", tables: list["Table"], background: list["Table"], n: int
) -> dict[str, Any]:
    import numpy as np

    from hedgerow.models.contributions import Explainer, needs_background

    n_rows = sum(table.n_rows for table in tables)
    if not background and needs_background(model) and n_rows >= _FEWEST_BACKGROUND_ROWS:
        background = tables
        note(
            "This copy of the model has no node sizes, so reasons compare each row with the "
            "others. For reasons that do not depend on those, give --background."
        )
    explain = Explainer(model, *background)
    by_file = [explain(table).reasons(n) for table in tables]
    return {name: np.concatenate([own[name] for own in by_file]) for name in by_file[0]}
