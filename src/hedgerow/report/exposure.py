"""Who learns what, in plain words. exposure.toml retells the tables of docs/privacy.md."""

from functools import cache
from importlib.resources import files

import msgspec

_FAMILIES = {"extra-trees": "forest", "tree": "forest", "scorecard": "boosting"}


class Exposure(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    summary: str
    learns: dict[str, str]  # by party
    limits: list[str]
    page: str  # of the manual, with the full account
    needs_consent: bool = False  # a real site refuses it until its policy lists it


def exposure_of(method: str, model: str, is_vertical: bool) -> Exposure:
    """`method` is a strategy, a protocol or "private"."""
    kind, entries = _FAMILIES.get(model, model), exposures()
    if method == "joint":
        return entries[kind]
    if method == "sealed" and not is_vertical:
        return entries["sealed-horizontal"]
    return entries.get(f"{method}-{kind}") or entries[method]


def caveats(
    method: str,
    n_sites: int,
    is_vertical: bool,
    *,
    lost_a_site: bool = False,
    has_auc: bool = False,
    is_scorecard: bool = False,
) -> list[str]:
    """What is true of this run, whatever its protocol."""
    remarks = [
        "Parties are assumed to follow the protocol. No outside cryptographer has reviewed it."
    ]
    if not is_vertical and method != "private":
        remarks.append(
            "The coordinator is assumed to collude with no site. The model is not differentially "
            "private: it comes from people's rows, and tells something about them."
        )
        if n_sites == 1:
            remarks.append("There was one site, so every total was that site's own figure.")
        if n_sites == 2:
            remarks.append(
                "With two sites, each can work out the other's part of any total it sees."
            )
        if has_auc:
            remarks.append(
                "Measuring AUC can show the coordinator the labels of the rows held back, in "
                "order of score, though not whose they are."
            )
    if is_vertical and is_scorecard:
        remarks.append("This is a scorecard, so each site also learnt the points of its own bins.")
    if lost_a_site:
        remarks.append(
            "A site left part-way. Totals with and without it show the coordinator that site's "
            "row count, and roughly how its values are spread."
        )
    return remarks


@cache
def exposures() -> dict[str, Exposure]:
    text = (files("hedgerow.report") / "exposure.toml").read_bytes()
    return msgspec.toml.decode(text, type=dict[str, Exposure])
