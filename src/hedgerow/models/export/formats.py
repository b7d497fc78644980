"""A model in another library's format."""

from importlib.util import find_spec
from pathlib import Path

from hedgerow.errors import SettingError
from hedgerow.files import PathLike
from hedgerow.models.export.xgboost_format import to_xgboost
from hedgerow.models.fitted import AnyModel
from hedgerow.models.model import Model


def format_for(path: PathLike, format: str | None) -> str | None:
    return format or ("onnx" if Path(path).suffix.lower() == ".onnx" else None)


def exported(model: AnyModel, format: str | None = None) -> bytes:
    """By default, trees go to XGBoost's format and other models to ONNX."""
    if format not in (None, "xgboost", "onnx"):
        raise SettingError(f"Cannot export to {format!r}. The formats are 'xgboost' and 'onnx'.")
    if isinstance(model, Model) and format != "onnx":
        return to_xgboost(model)
    if format == "xgboost":
        raise SettingError(f"XGBoost's format is for trees. Export {model.headline} to 'onnx'.")
    if find_spec("onnx") is None:
        raise SettingError('Exporting to ONNX needs an extra: pip install "hedgerow[onnx]".')
    from hedgerow.models.export.onnx_format import to_onnx

    return to_onnx(model)
