"""A regression's formula, from the text that a user gave to a job's typed terms and roles."""

from collections.abc import Mapping
from typing import Any

from msgspec import UNSET, UnsetType
from msgspec.structs import asdict, replace

from hedgerow.data.roles import Roles
from hedgerow.data.table import fold
from hedgerow.errors import SettingError
from hedgerow.models.formula.terms import Formula
from hedgerow.models.target import WantedTask


def formula_roles(text: str, given: Mapping[str, Any]) -> dict[str, str]:
    """The label, event, entry and offset that a formula names. Any that are `given` must agree."""
    from hedgerow.models.formula.syntax import parse  # slow to import

    roles = parse(text).roles
    for role, name in roles.items():
        other = given.get(role)
        if other is not None and not (isinstance(other, str) and fold(other) in ("", fold(name))):
            raise SettingError(f"The formula names the {role}, {name!r}. Do not give another.")
    return roles


def take_formula(
    model: str, given: Mapping[str, Any], roles: Roles, task: WantedTask, is_vertical: bool
) -> tuple[Formula | UnsetType, Roles, WantedTask]:
    if (text := given.get("formula")) is None:
        return UNSET, roles, task
    if model != "linear":
        raise SettingError(
            f"A formula is for the model 'linear', not {model!r}. For other models, define columns "
            "under [derive] in the study, and drop those that are not wanted."
        )
    if is_vertical or "epsilon" in given:
        raise SettingError(
            "A formula is for sites with the same columns, with no id and no epsilon. Define "
            "transforms and products under [derive] in the study instead."
        )
    from hedgerow.models.formula.syntax import parse

    formula = parse(text).formula
    roles = replace(roles, **formula_roles(text, asdict(roles)))
    if not formula.has_dot:
        roles = replace(roles, only=tuple(formula.columns))
    if roles.event and task != "survival":
        raise SettingError("Surv() is for Cox regression. In Python, use CoxRegression.")
    return formula, roles, task or ("regression" if formula.label_function else None)
