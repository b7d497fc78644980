"""The job that trains under SecureBoost or noisy buckets, and its options."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

from hedgerow.data.roles import without
from hedgerow.data.table import Table
from hedgerow.errors import PolicyError, SettingError
from hedgerow.federation.job import Demands, Job
from hedgerow.models.losses import loss_named
from hedgerow.models.scorecard import model_name
from hedgerow.models.settings import BoostingSettings, checked
from hedgerow.models.vertical.label_led import Buckets, SecureBoost, TwoParty
from hedgerow.protocols.vertical.alignment import holds_label
from hedgerow.protocols.vertical.job import MAX_DEPTH, VerticalJob

USUAL_BUCKETS = 16  # the more there are, the more of them randomised response gets wrong
_PROTOCOLS: dict[str, Any] = {kind.name: kind for kind in (TwoParty, SecureBoost, Buckets)}


class LabelLedJob(VerticalJob, kw_only=True, tag="TwoPartyJob"):
    settings: BoostingSettings
    protocol: SecureBoost | Buckets

    def __post_init__(self) -> None:
        super().__post_init__()
        settings, protocol = self.settings, self.protocol
        task = loss_named(loss).task if (loss := getattr(settings, "loss", None)) else self.task
        if "survival" in (task, self.task) or self.roles.event:
            raise SettingError(f"The protocol {protocol.name!r} does not take a survival task.")
        if settings.max_depth > MAX_DEPTH:
            raise SettingError(f"Vertical trees may have a depth of at most {MAX_DEPTH}.")
        if self.repeats_ids and not isinstance(protocol, TwoParty):
            raise SettingError(
                f"The protocol {protocol.name!r} takes one row for each id, so the id cannot be "
                "the person. For several rows, use the protocol 'two-party' or 'sealed'."
            )
        if self.samples_by_gradient and settings.subsample == 1:
            raise SettingError("Gradient sampling needs a subsample below 1: the share to keep.")

    @property
    def samples_by_gradient(self) -> bool:
        return isinstance(self.protocol, SecureBoost) and self.protocol.gradient_sampling

    @property
    def shows_samples(self) -> bool:
        """Whether a partner sees how its splits and its categories' order vary with the sample."""
        return isinstance(self.protocol, SecureBoost) and self.settings.subsample < 1

    def demands(self, columns: Sequence[str]) -> Demands:
        used, epsilons = self.used_columns(columns), None
        surely_has_label = self.label_site is None and not without([self.roles.label], columns)
        if isinstance(self.protocol, Buckets) and not surely_has_label:
            epsilon = self.protocol.epsilon
            epsilons = epsilon, epsilon * (len(used) - len(self.id_columns))
        return Demands(
            "train",
            used,
            model=model_name(self.settings),
            strategy=self.protocol.name,
            smallest_leaf=self.settings.min_samples_leaf,
            local_epsilons=epsilons,
        )


def is_label_led(job: Job) -> TypeGuard[VerticalJob]:
    """Whether it trains with no third party, so that the sites match their ids themselves."""
    return isinstance(job, VerticalJob) and hasattr(job, "protocol")


def require_partner(job: VerticalJob, table: Table, site: str) -> None:
    """For when another site coordinates. By naming a label here, it could have this site train
    on its exact values, and report the gains."""
    if holds_label(job, table, site):
        raise PolicyError(
            f"It has a column {job.roles.label!r}, but when the coordinator is a site, only "
            "that site may hold the label, whatever the policy. Name the coordinator with "
            "--label-site (in Python, label_site=), or let the label holder coordinate."
        )


def take_protocol(
    model: str, given: dict[str, Any], is_vertical: bool, aliases: Mapping[str, str]
) -> TwoParty | SecureBoost | Buckets | None:
    """Remove the protocol and its options from a user's settings. None stands for sealed."""
    name = given.pop("protocol", None)
    if name not in (None, "sealed", *_PROTOCOLS):
        raise SettingError(f"The protocol must be one of sealed, {', '.join(_PROTOCOLS)}.")
    if name and not is_vertical:
        raise SettingError(
            f"The protocol {name!r} applies only to sites that are matched by an id."
        )
    options = {}
    for owner, kind in _PROTOCOLS.items():
        for option in kind.__struct_fields__:
            if option == "epsilon" and not is_vertical:  # there, it is for private training
                continue
            if (value := given.pop(option, False)) is False:
                continue
            if owner != name:
                alias = aliases.get(option, option)
                raise SettingError(f"{alias} applies, with an id, only to the protocol {owner!r}.")
            options[option] = value
    if name not in _PROTOCOLS:
        return None
    if model != "boosting" and name != TwoParty.name:
        raise SettingError(f"The protocol {name!r} trains boosted trees, not the model {model!r}.")
    if name == Buckets.name:
        if "epsilon" not in options:
            alias = aliases.get("epsilon", "epsilon")
            raise SettingError(f"The protocol 'buckets' needs {alias}, for each partner's column.")
        given.setdefault("max_bins", USUAL_BUCKETS)
    return checked(_PROTOCOLS[name], options, aliases)
