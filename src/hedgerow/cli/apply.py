"""Commands that take a model: `open`, `rules` and `export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from hedgerow.cli import options
from hedgerow.cli.display import note
from hedgerow.cli.predict import predict as predict
from hedgerow.cli.summary import summary as summary
from hedgerow.errors import SettingError
from hedgerow.outputs import EXPORT

if TYPE_CHECKING:
    from hedgerow.models.fitted import AnyModel


def open_model(
    folder: Annotated[Path, Argument(metavar="MODEL", help="A folder with every site's part.")],
    out: Annotated[Path, Option(metavar="FILE", help="Where to save the ordinary model.")],
) -> None:
    """Join all the parts of a vertical model into an ordinary one."""
    from hedgerow.runtime.vertical_model import open_folder

    if folder.is_file():
        raise SettingError(f"{folder} is one file. Give the folder that `train --id` wrote.")
    options.check_model_output(out, list(folder.glob("*.json")))
    open_folder(folder).save(out)
    note(f"Wrote {out}. It shows every site's columns and splits.")


def rules(
    model_file: options.ModelFile,
    tree: Annotated[int, Option(help="Which tree, counting from 0.")] = 0,
) -> None:
    """Print a tree as rules."""
    from hedgerow.models.export.rules import as_rules
    from hedgerow.models.model import Model

    model = _ordinary(model_file)
    if not isinstance(model, Model):
        raise SettingError(
            f"Only trees have rules, and {model_file} is {model.headline}. "
            "`hedgerow summary` shows coefficients and centres."
        )
    print(as_rules(model, tree))


def _ordinary(model_file: Path) -> "AnyModel":
    from hedgerow.models.fitted import load_model

    if model_file.is_dir():
        raise SettingError("A vertical model must be opened first, with `hedgerow open`.")
    return load_model(model_file)


def export(
    model_file: options.ModelFile,
    out: Annotated[Path, Option(metavar="FILE", help="Where to write it.")],
    format: Annotated[
        Literal["xgboost", "onnx"] | None,
        Option(help="[default: xgboost for trees, unless FILE ends in .onnx]"),
    ] = None,
) -> None:
    """Write a model in another library's format."""
    from hedgerow.files import write_atomically
    from hedgerow.models.export.formats import exported, format_for
    from hedgerow.models.model import Model

    options.check_output(out, [model_file], EXPORT)
    model = _ordinary(model_file)
    write_atomically(out, exported(model, chosen := format_for(out, format)))
    note(f"Wrote {out}.")
    if chosen == "onnx" or not isinstance(model, Model):
        return
    if any(feature.kind == "text" for feature in model.features):
        note(
            "XGBoost misreads categories that the model does not name. "
            "Give it hedgerow.load(MODEL).encode(table)."
        )
    if not model.has_statistics:
        note("This copy of the model has no node sizes: it predicts, but SHAP needs them.")
