"""Results for a report, from a model's file or from what a command printed with `--json`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from hedgerow.errors import DataError
from hedgerow.models.fitted import load_model
from hedgerow.models.validation_tables import Validation
from hedgerow.protocols.horizontal.incidence import Incidence
from hedgerow.protocols.horizontal.kaplan_meier import Curve
from hedgerow.runtime.validation import SiteValidation
from hedgerow.runtime.vertical_model import load_overview
from hedgerow.statistics.balance import Balance
from hedgerow.statistics.correlations import Correlations
from hedgerow.statistics.crosstab import CrossTable
from hedgerow.statistics.table_one import TableOne
from hedgerow.stored import format_of

_KINDS = (
    TableOne,
    CrossTable,
    Correlations,
    Balance,
    SiteValidation,
    Validation,
    dict[str, Curve],
    dict[str, dict[str, Incidence]],
)


def read_result(path: Path) -> Any:
    if path.is_dir():
        return load_overview(path)
    if format_of(path):
        return load_model(path)
    with suppress(msgspec.DecodeError, RecursionError):
        content = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        if "pooled" in content:  # both kinds of validation repeat their figures by name
            content["sites"] = {"figures": content.get("figures")}
        elif "figures" in content:
            content = {name: content.get(name, []) for name in Validation.__struct_fields__}
        for kind in _KINDS if content else ():
            with suppress(msgspec.ValidationError):
                return msgspec.convert(content, kind, str_keys=True)
    raise DataError(
        f"{path} is no model, nor what --json printed for evaluate --curves, leave-site-out, "
        "survival, balance, or stats with --by, --crosstab or --correlations. It must be in UTF-8."
    )
