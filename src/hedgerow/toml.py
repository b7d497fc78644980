"""Reading the TOML files that people write: policies, rosters, schemas and studies."""

import tomllib
from os import PathLike
from pathlib import Path
from typing import Any

_HINTS = {
    ("hex value", "Unescaped '\\'"): (
        "A backslash starts an escape. Write a Windows path in single quotes, or with /"
    ),
    ("Invalid value",): 'Text needs straight quotes, as in "age"; true and false are lower case',
    ("Cannot overwrite", "Cannot declare"): "Two sites or settings have one name",
}


def read_toml(path: str | PathLike[str]) -> dict[str, Any]:
    """Raises ValueError, whose message has the remedy and no full stop."""
    try:
        text = Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("It is not UTF-8 text; save it as UTF-8") from None
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hints = [hint for signs, hint in _HINTS.items() if any(s in str(error) for s in signs)]
        if "\N{NO-BREAK SPACE}" in text:
            hints = ["It has a no-break space, as text copied from a page may. Retype that line"]
        raise ValueError(". ".join([f"It is not valid TOML: {error}", *hints])) from None
