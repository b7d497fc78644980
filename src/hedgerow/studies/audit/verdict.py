"""An audit's findings in a few sentences, for someone who must decide whether the job may run."""

from collections.abc import Sequence

from hedgerow.studies.audit.labels import FROM_THE_MODEL
from hedgerow.studies.audit.membership import MEMBERSHIP
from hedgerow.studies.audit.result import Finding, Source
from hedgerow.studies.audit.scoring import ALL, spelt

UNDER_EPSILON = ", under an epsilon of 1"
EPSILON = (
    "No protocol can prevent that. Training with --epsilon bounds it, and a site demands that with "
    "`private = true` in its study."
)
NO_PRIVATE_FORM = (
    "No protocol can prevent that. Only --epsilon bounds it, and this kind of model cannot be "
    "trained under one: choose boosting, a forest or a regression, or limit who gets the model."
)
AT_THE_SOURCE = (
    "No protocol can prevent that, and --epsilon does not bound a vertical model. Keep the parts "
    "apart, limit scoring with max_scores_per_person, or use [randomise] in a site's policy."
)
SMALLER_EPSILON = "The epsilon bounds that, and a smaller one bounds it more tightly."
_INVENTING = (
    "No protocol can tell such a table from a real one. A partner's quotas (max_vertical_jobs, "
    "max_scores_per_person and max_models_per_person) limit this, its audit log records each job, "
    "and [randomise] in its policy bounds what any job can show."
)


def verdicts(findings: Sequence[Finding], remedy: str, is_private: bool) -> dict[Source, str]:
    def of(source: Source) -> list[Finding]:
        return [its for its in findings if its.source == source]

    found: dict[Source, str] = {"model": _of_model(of("model"), remedy)}
    found["messages"] = _of_messages(of("messages"), is_private)
    if options := of("options"):
        found["options"] = _of_options(options)
    if invented := of("invented"):
        found["invented"] = _of_inventing(invented)
    return found


def _of_model(findings: Sequence[Finding], remedy: str) -> str:
    own = [its for its in findings if not its.inference.endswith(UNDER_EPSILON)]
    if not (gains := [its for its in own if its.gains]):
        return "No inference on the model itself clearly beat guessing."
    by_name = {its.inference: its for its in findings}
    labels, members = (by_name.get(its.name) for its in (FROM_THE_MODEL, MEMBERSHIP))
    sentences = []
    if labels and labels.gains:
        much = "most" if labels.outcome == "succeeds" else "some"
        sentences += [
            f"The model itself gives away {much} of the labels that it could not predict.",
            f"{labels.observer.capitalize()} who knows the other columns of the people in it gets "
            f"{_figures(labels)} from its predictions.",
        ]
    if members and members.gains:
        sentences += [
            "The model itself tells who was in its training rows." * (not sentences),
            f"{members.observer.capitalize()} who has people's records tells who took part with "
            f"{_figures(members)} by guessing.",
        ]
    if others := [its for its in gains if its not in (labels, members)]:
        opening = "It also tells more" if sentences else "The model itself tells about its rows"
        sentences.append(f"{opening}: {_listed(others)}.")
    sentences.append(remedy)
    private = [
        f"{its.inference.removesuffix(UNDER_EPSILON).lower()} came to {_figures(its)}"
        for its in findings
        if its not in own
    ]
    if private:
        sentences.append(f"With --epsilon 1 on these rows, {', and '.join(private)}.")
    return " ".join(filter(None, sentences))


def _of_messages(findings: Sequence[Finding], is_private: bool) -> str:
    if gains := [its for its in findings if its.gains]:
        return f"The messages tell more than the model alone: {_listed(gains)}."
    if is_private:
        return "The messages are noisy sums, and the epsilon bounds them and the model together."
    if all(its.outcome == "untested" for its in findings):
        return "No inference here could be tested on this job's messages."
    why = ", which left next to nothing to learn" * any(its.guess > ALL for its in findings)
    return f"No inference on the messages clearly beat the model alone{why}."


def _of_options(findings: Sequence[Finding]) -> str:
    refused = sum(its.outcome == "refused" for its in findings)
    count = f"Of {len(findings)} attempts with other jobs, the sites refused {refused}"
    if gains := [its for its in findings if its.gains]:
        return f"{count}. Some got through: {_listed(gains)}."
    return f"{count}{', and no other clearly beat guessing' * (refused < len(findings))}."


def _of_inventing(findings: Sequence[Finding]) -> str:
    if not (gains := [its for its in findings if its.gains]):
        return f"A label holder that made up its table read no partner's cells here. {_INVENTING}"
    best = max(gains, key=lambda its: its.result)
    return (
        "A label holder that makes up its table reads a partner's cells for people of its choice: "
        f"{_figures(best)} by guessing. {_INVENTING}"
    )


def _figures(finding: Finding) -> str:
    result, guess = (spelt(finding.measure, its) for its in (finding.result, finding.guess))
    right = " right" if "right" in finding.measure else ""
    return f"{result}{right}, against {guess.removeprefix('an AUC of ')}"


def _listed(findings: Sequence[Finding]) -> str:
    return "; ".join(
        f"{its.inference[0].lower()}{its.inference[1:]}, for {its.observer} ({_figures(its)})"
        for its in findings
    )
