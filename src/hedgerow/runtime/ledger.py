"""What a site's owner sees of its records, and the two consents that only the owner can give."""

from dataclasses import dataclass, replace
from pathlib import Path

from hedgerow.errors import SettingError
from hedgerow.files import PathLike
from hedgerow.privacy.accounting import epsilon_of
from hedgerow.privacy.ledger import Ledger
from hedgerow.privacy.releases import Releases, RowSet
from hedgerow.runtime import records
from hedgerow.runtime.answers import Answers, usual_answers
from hedgerow.runtime.api import usual_audit_log
from hedgerow.runtime.audit import AuditLog
from hedgerow.runtime.identity import Identity
from hedgerow.runtime.policy import Policy
from hedgerow.runtime.vault import quotas_of, usual_ledger


@dataclass(frozen=True)
class PrivateJob:
    began: str
    job: str
    sums: int
    epsilon: float


@dataclass(frozen=True)
class Quota:
    name: str
    used: int
    limit: int | None  # if the policy was given
    setting: str


@dataclass(frozen=True)
class Statement:
    epsilon: float  # spent in all
    delta: float
    budget: float | None
    left: float | None  # the largest epsilon of one more job
    jobs: list[PrivateJob]
    quotas: list[Quota]
    people_scored: int  # in the last 30 days
    parameters: int  # random features and hidden units, over all jobs
    row_sets: list[RowSet]
    accepted: list[RowSet]  # by this call
    renewed: list[str]


def ledger(
    file: PathLike | None = None,
    *,
    key: PathLike | None = None,
    policy: Policy | PathLike | None = None,
    accept_rows: bool = False,
    renew: bool = False,
) -> Statement:
    """What a site has spent of its privacy budget and its quotas.

    Give a real site's `key`, a ledger's `file`, or a simulated site's folder. `accept_rows` lets
    jobs use the rows that the site has refused for being too like earlier ones. `renew` goes on
    without a record that has been lost.
    """
    if bool(file) == bool(key):
        raise SettingError("Give either the site's --key or a ledger's file.")
    if renew and not key:
        raise SettingError("Renewing needs the site's --key, to sign the audit log.")
    given = Path(file or key or "")
    given.stat()  # a mistyped name must not look like a site that has spent nothing
    has_policy = policy is not None
    if not isinstance(policy, Policy):
        policy = Policy.load(policy) if policy else Policy()
    path = usual_ledger(given) if key else given / "privacy.ledger" if given.is_dir() else given
    book, releases = Ledger(path, policy.privacy), Releases(path.with_suffix(".releases"))
    log, kept = usual_audit_log(given if key else path), (book, releases)
    answers = [Answers({}, usual_answers(given))] if key else []
    everything: list[records.Record] = [*kept, *answers]
    renewed = records.renew(AuditLog(log, Identity.load(given)), everything) if renew else []
    expected = records.Expected(log).refresh()
    for record in everything:
        expected.check(record)
    for record in kept:
        if record.path and not record.path.exists():
            record.path = None  # looking makes no file
    accepted = releases.accept_rows() if accept_rows else []

    limits, scores, delta = quotas_of(policy), releases.scores(), policy.privacy.delta
    quotas = [Quota(kind, n, *limits.of(kind)[::-1]) for kind, n in releases.jobs().items()]
    most = max(scores, default=0), limits.max_scores_per_person, "max_scores_per_person"
    quotas.append(Quota("scores of one person in 30 days", *most))
    return Statement(
        book.spent(),
        delta,
        policy.privacy.budget,
        book.left(),
        [PrivateJob(e.began, e.purpose, e.sums, epsilon_of(e.cost, delta)) for e in book.entries()],
        quotas if has_policy else [replace(its, limit=None) for its in quotas],
        sum(scores.values()),
        releases.parameters(),
        releases.row_sets(),
        accepted,
        renewed,
    )
