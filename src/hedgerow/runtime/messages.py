"""The messages that open and close every job, and how logs identify a job and its result."""

import hashlib
from typing import Annotated, Any

import msgspec

from hedgerow.data.encoding import ColumnProfile
from hedgerow.data.table import Table
from hedgerow.disclosure.scope import Scope
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.job import Job, Vault
from hedgerow.federation.messages import Message, Token, encode
from hedgerow.protocols.horizontal.setup import columns
from hedgerow.protocols.vertical import alignment
from hedgerow.protocols.vertical.job import VerticalJob
from hedgerow.protocols.vertical.splitting import training_rows
from hedgerow.runtime.registry import AnyJob, spec_of

MAX_SITES = 1000
SiteName = Annotated[str, msgspec.Meta(max_length=200)]


class Invitation(Message):
    job: AnyJob
    sites: Annotated[list[SiteName], msgspec.Meta(max_length=MAX_SITES)]
    attempt: Token  # new for each attempt at the job
    is_dry_run: bool = False


class DryRunReply(Message):
    """The answer to a dry run: what the site would say of its columns in the job itself."""

    columns: columns.Columns | alignment.Offer
    rehearses: bool = False  # whether it would go on to compare its values or ids with the others'


class DryRunDecision(Message):
    """Whether a dry run goes on, now that every site has answered."""

    goes_on: bool
    label_holder: SiteName | None = None


class Done(Message):
    model_hash: str | None
    notes: Annotated[tuple[str, ...], msgspec.Meta(max_length=1000)] = ()
    usual: dict[str, ColumnProfile] = msgspec.field(default_factory=dict)  # for the model to store


class Saved(Message):
    """The coordinator's result is safe, so sites may delete their checkpoints."""


def serve_rows(
    job: Job,
    table: Table,
    coordinator: SiteChannel,
    vault: Vault,
    scope: Scope,
    secret: bytes,
    first_row: int = 0,
) -> Any:
    """A site's side of an admitted job, on its whole table or on the shard from `first_row`."""
    table = scope.apply(table, secret, coordinator.name, first_row)
    if isinstance(job, VerticalJob):
        table = training_rows(job, table, coordinator)
    return spec_of(job).serve(job, table, coordinator, vault)


def job_hash(job: Job) -> str:
    return hashlib.sha256(encode(job.for_sites())).hexdigest()


def model_hash(result: object) -> str | None:
    return result.digest() if hasattr(result, "digest") else None


def describe(job: Job) -> dict[str, Any]:
    """The job in plain values, for people and logs. A model in it stands as its hash."""
    fields = msgspec.structs.asdict(job.for_sites())
    return {"type": job.__struct_config__.tag} | {
        name: model_hash(value) or msgspec.to_builtins(value)
        for name, value in fields.items()
        if value is not None and value is not msgspec.UNSET
    }
