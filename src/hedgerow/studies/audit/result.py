"""What an audit found."""

from typing import Literal

import msgspec

# "untested": the inference failed on the control too, so its failure here shows nothing.
Outcome = Literal["refused", "fails", "partly succeeds", "succeeds", "untested"]
# What an inference reads: the finished model, a party's view of the job, another job with options
# of the observer's choice, or jobs on a table that the observer has made up.
Source = Literal["model", "messages", "options", "invented"]
TITLES: dict[Source, str] = {
    "model": "What the model itself gives away",
    "messages": "What the messages add",
    "options": "What other jobs at the same sites could get",
    "invented": "What a label holder gets by inventing its table",
}


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    """The three figures are in one measure, from 0 to 1. Higher is better for the observer."""

    inference: str
    observer: str
    measure: str
    result: float  # from the observer's recorded view
    guess: float  # without that view
    control: float  # from an unprotected view
    control_name: str
    outcome: Outcome
    from_model: bool  # it needs only the finished model, so no protocol could prevent it
    sentence: str
    source: Source = "messages"
    guess_name: str = "guessing"
    refusal: str | None = None  # in the sites' words

    @property
    def gains(self) -> bool:
        return self.outcome in ("partly succeeds", "succeeds")


class Audit(msgspec.Struct, frozen=True, kw_only=True):
    verdict: str
    job: str  # such as "boosting, joint"
    sites: list[str]
    rows: int  # that were trained on; as many again were kept out
    findings: list[Finding]
    notes: list[str]  # what was not tried, and why
    seconds: float
    verdicts: dict[Source, str] = {}  # the parts of the verdict
    refusal: str | None = None  # of the job itself, by sites with the policy and the study

    def sections(self) -> list[tuple[str, str, list[Finding]]]:
        """Each source's title, verdict and findings."""
        by_source = {source: [f for f in self.findings if f.source == source] for source in TITLES}
        return [
            (TITLES[source], self.verdicts.get(source, ""), found)
            for source, found in by_source.items()
            if found or source in self.verdicts
        ]
