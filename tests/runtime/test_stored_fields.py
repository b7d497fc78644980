"""No tag, field or choice that a release stored is ever renamed or removed.

A class's name is its tag unless it pins another, so a plain rename could break users' files.
"""

import json
from pathlib import Path

import msgspec.inspect as types
import pytest
from sklearn.base import clone

import hedgerow as hr
from hedgerow.runtime.checkpoint import Checkpoint
from hedgerow.runtime.registry import JOBS
from hedgerow.stored import FORMATS, Stored
from tests.helpers import patients
from tests.privacy.common import schema
from tests.runtime.test_stored import INTERRUPTED, SMALL, STORED, train

PINNED = json.loads((STORED / "fields.json").read_text())
HORIZONTAL = {
    "boosting": hr.BoostingClassifier(1, **SMALL),
    "cyclic": hr.BoostingClassifier(1, strategy="cyclic", **SMALL),
    "private": hr.BoostingClassifier(1, epsilon=1, schema=schema()),
}


def names(kind, within=()):
    """A struct's tag, fields and choices, with those of every struct in it, as nested dicts."""
    match kind:
        case types.StructType() if kind.cls in within:  # a formula's expressions nest
            return {}
        case types.StructType():
            within = (*within, kind.cls)
            fields = {field.encode_name: names(field.type, within) for field in kind.fields}
            return {f"{kind.tag_field}={kind.tag}": fields} if kind.tag else fields
        case types.LiteralType():
            return {f"={value}": {} for value in kind.values}
    parts = [getattr(kind, name, None) for name in ("type", "item_type", "value_type")]
    parts += [*getattr(kind, "types", ()), *getattr(kind, "item_types", ())]
    return {name: inner for part in parts if part for name, inner in names(part, within).items()}


def missing(pinned, found, path=""):
    for name, inner in pinned.items():
        yield from (
            missing(inner, found[name], f"{path}/{name}") if name in found else [f"{path}/{name}"]
        )


def stored_types(base=Stored):
    for kind in base.__subclasses__():
        yield from stored_types(kind)
        if "FORMAT" in vars(kind):
            yield kind


def checkpoint_type(name, folder):
    asked, restore = [], Checkpoint.restore
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Checkpoint, "restore", lambda self, kind: asked.append(kind) or restore(self, kind)
        )
        if name in INTERRUPTED:
            train(name, folder)
        else:
            clone(HORIZONTAL[name]).fit(hr.simulate([patients(), patients(seed=1)]), "y")
    return asked[0]


def test_files_keep_their_fields():
    found = {kind.FORMAT: names(types.type_info(kind)) for kind in stored_types()}
    assert found.keys() <= FORMATS.keys()
    assert not [*missing(PINNED["files"], found)]


def test_jobs_keep_their_fields():
    """They are in checkpoints and audit logs."""
    found = {tag: inner for job in JOBS for tag, inner in names(types.type_info(job)).items()}
    assert not [*missing(PINNED["jobs"], found)]


@pytest.mark.parametrize("name", [*INTERRUPTED, *HORIZONTAL])
def test_checkpoints_keep_their_fields(name, tmp_path):
    found = names(types.type_info(checkpoint_type(name, tmp_path)))
    assert not [*missing(PINNED["checkpoints"][name], found)]


def test_a_renamed_field_would_be_noticed():
    found = names(types.type_info(type(hr.load(STORED / "model_v1_huber.json").model_)))
    found["target"]["label"] = found["target"].pop("name")
    assert [*missing(PINNED["files"]["model"], found)] == ["/target/name"]


def test_the_manual_lists_every_format():
    manual = (Path(__file__).parents[2] / "docs" / "formats.md").read_text()
    assert not [name for name in FORMATS if f"`{name}`" not in manual]
