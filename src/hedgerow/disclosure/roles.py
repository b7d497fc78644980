"""Rule 1: a site serves a study, not a table. What a study permits, before any row is read."""

from collections.abc import Iterator, Sequence

from hedgerow.data.roles import Named, without
from hedgerow.data.schema import Schema
from hedgerow.data.study import Study
from hedgerow.data.table import fold

DISTINCT = "text that is nearly all distinct"
_ROLE_WORDS = {
    "label": "a label",
    "id": "an id",
    "person": "the person",
    "event": "an event",
    "entry": "an entry time",
    "validation": "a validation flag",
    "weight": "a weight",
    "offset": "an offset",
    "groups": "a group",
}


def undeclared(study: Study, named: Named) -> Iterator[str]:
    for role, name in named:
        if not study.declares(role, name):
            yield (
                f"It does not declare {name!r} as {_ROLE_WORDS[role]}; naming it under `{role}` "
                "would permit that."
            )


def contradictions(study: Study, schema: Schema, columns: Sequence[str]) -> Iterator[str]:
    """Of a private job's schema."""
    own, theirs = study.schema.by_folded_name(), schema.by_folded_name()
    for name in columns:
        if fold(name) in own and theirs.get(fold(name), own[fold(name)]) != own[fold(name)]:
            yield f"The job's schema differs from it in column {name!r}: use the study as schema."


def non_features(study: Study, *, in_statistics: bool = False) -> dict[str, str]:
    """By folded name, what each column is that no job may use as a feature."""
    roles = ["id", "person"] + ["label", "event", "entry", "validation"] * (not in_statistics)
    reasons = {}
    for role in (role for role in roles if role not in ("entry", "validation")):
        for name in without(study.sources(study.names(role)), study.also_features):
            reasons[fold(name)] = f"a source of {_ROLE_WORDS[role]}"
    return reasons | {fold(n): _ROLE_WORDS[role] for role in roles for n in study.names(role)}


def unused_roles(study: Study, features: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The declared weights and offsets among a job's features, each with its role in words."""
    for role in ("weight", "offset"):
        for name in without(study.names(role), study.also_features):
            if not without([name], features):
                yield name, _ROLE_WORDS[role]


def refusal_of_feature(name: str, reason: str) -> str:
    remedy = "; naming it under `also_features` would permit that" * ("source" in reason)
    remedy += "; listing its categories would permit that" * (reason == DISTINCT)
    return f"Column {name!r} is {reason}, and so cannot be a feature{remedy}."
