"""Versioned JSON files. Each names its format and version, and is checked in full when read."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from hedgerow.errors import DataError
from hedgerow.files import PathLike, write_atomically

Content = TypeVar("Content")


class _Header(msgspec.Struct):
    format: str
    version: int


def to_json(name: str, version: int, content: Any) -> bytes:
    return msgspec.json.encode({"format": f"hedgerow {name}", "version": version, name: content})


def store(path: PathLike, name: str, version: int, content: Any, *, private: bool = False) -> None:
    write_atomically(path, to_json(name, version, content) + b"\n", private=private)


def format_of(path: PathLike) -> str | None:
    """The name that `store` was given, if this is such a file."""
    header = _header(path)
    return header.format.removeprefix("hedgerow ") if header else None


def version_of(path: PathLike) -> int:
    """1 for a file that is not such a file, which `retrieve` then refuses."""
    header = _header(path)
    return max(header.version, 1) if header else 1


def _header(path: PathLike) -> _Header | None:
    try:
        return msgspec.json.decode(Path(path).read_bytes(), type=_Header)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def retrieve(path: PathLike, name: str, version: int, kind: type[Content]) -> Content:
    data = Path(path).read_bytes()
    try:
        header = msgspec.json.decode(data, type=_Header)
        if header.format != f"hedgerow {name}":
            raise DataError(f"{path} is a {header.format}, not a {name}.")
        if header.version != version:
            raise DataError(
                f"{path} is in version {header.version} of its format, and this Hedgerow reads "
                f"version {version}. Upgrade Hedgerow."
            )
        body = msgspec.json.decode(data, type=dict[str, msgspec.Raw]).get(name, b"null")
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DataError(f"{path} is not a Hedgerow {name}, or is damaged: {error}") from None
