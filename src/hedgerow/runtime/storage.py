"""What a site keeps from job to job: model parts, checkpoints, results, ledgers and models."""

import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from hedgerow.data.reading.parquet import stamp
from hedgerow.errors import HedgerowError, PolicyError, SettingError
from hedgerow.federation.job import Job, State
from hedgerow.files import PathLike, remove
from hedgerow.models.fitted import AnyModel, load_model
from hedgerow.privacy.ledger import Ledger
from hedgerow.privacy.releases import Quotas, Releases
from hedgerow.protocols.horizontal.evaluation import EvaluationJob
from hedgerow.protocols.horizontal.trees.boosting import BoostingJob
from hedgerow.protocols.horizontal.trees.local_forest import LocalForestJob
from hedgerow.runtime.policy import Policy
from hedgerow.stored import Stored

log = logging.getLogger(__name__)
_CHARGING = threading.Lock()  # a site with two rosters may score for both at once


class ScoringLedger(msgspec.Struct, Stored, forbid_unknown_fields=True):
    FORMAT = "scoring ledger"
    rows: int


class MemoryStorage:
    """A simulated site's stored objects, by name, with its ledgers."""

    def __init__(self, policy: Policy | None = None) -> None:
        self._cap = policy.max_scored_rows if policy else None
        self._contents: dict[str, Any] = {}
        self._deferred: list[str] | None = None
        self.ledger = Ledger(None, policy.privacy if policy else None)
        self.releases = Releases(None, quotas_of(policy) if policy else None)

    def get(self, name: str, kind: type[State]) -> State | None:
        return self._contents.get(name)

    def put(self, name: str, content: Any) -> None:
        self._contents[name] = content

    def discard(self, name: str) -> None:
        if self._deferred is None:
            self._remove(name)
        else:
            self._deferred.append(name)

    @contextmanager
    def deferring(self) -> Iterator[list[str]]:
        """In this block, `discard` only adds the name to the list that is yielded."""
        self._deferred = []
        try:
            yield self._deferred
        finally:
            self._deferred = None

    def _remove(self, name: str) -> None:
        self._contents.pop(name, None)

    def charge_scoring(self, model: str, n_rows: int) -> None:
        """Recorded before any row is scored, so a failed job is not refunded."""
        name = f"scored-{model}.json"
        with _CHARGING:
            total = (self.get(name, ScoringLedger) or ScoringLedger(0)).rows + n_rows
            if self._cap is not None and total > self._cap:
                raise PolicyError(
                    "Its policy refuses the job. This model would have scored more rows than the "
                    f"cap; max_scored_rows = {total} would permit it."
                )
            self.put(name, ScoringLedger(total))


class FolderStorage(MemoryStorage):
    """A site's stored objects as files in a folder."""

    def __init__(
        self, folder: PathLike, policy: Policy | None = None, ledger: PathLike | None = None
    ) -> None:
        """A real site gives its privacy `ledger` a path, and its record of releases goes beside
        that. A simulated one's are in the folder."""
        super().__init__(policy)
        self.folder = Path(folder)
        path = ledger or self.folder / "privacy.ledger"
        self.ledger = Ledger(path, self.ledger.limits, is_simulated=ledger is None)
        beside = Path(path).with_suffix(".releases")
        self.releases = Releases(beside, self.releases.quotas, is_simulated=ledger is None)

    def get(self, name: str, kind: Any) -> Any:
        path = self.folder / name
        return kind.load(path) if path.exists() else None

    def put(self, name: str, content: Any) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        content.save(self.folder / name)

    def _remove(self, name: str) -> None:
        remove(self.folder / name)


def usual_ledger(key: PathLike) -> Path:
    """Beside a real site's key, so that it does not change with the folder for its models."""
    return Path(key).resolve().with_suffix(".ledger")


def quotas_of(policy: Policy) -> Quotas:
    return Quotas(
        policy.max_fits,
        policy.max_vertical_jobs,
        policy.max_scores_per_person,
        policy.min_leaf,
        policy.min_rows_per_parameter,
        policy.max_models_per_person,
        policy.max_column_epsilon,
        policy.max_row_epsilon,
    )


def model_key(model: AnyModel) -> str:
    """A model's hash without its label's name, which the study checks."""
    target = model.target and replace(model.target, name="", event=model.target.event and "event")
    return replace(model, target=target).digest()


def model_keys(models: Any) -> list[str]:
    """The keys of one or several fitted estimators, models or their files."""
    keys = []
    for given in models if isinstance(models, list | tuple) else [models]:
        model = load_model(given) if isinstance(given, str | Path) else given
        if not isinstance(model := getattr(model, "model_", model), AnyModel):
            raise SettingError("`models` takes fitted horizontal estimators, or their files.")
        keys.append(model_key(model))
    return keys


def carried_model(job: Job) -> str | None:
    """The key of the model that the job would apply to a site's rows."""
    if isinstance(job, LocalForestJob) and job.growers is not None:
        return job.amends or ""
    if weighting := getattr(job, "weighting", None):
        return model_key(weighting.model)
    if isinstance(job, EvaluationJob):
        return model_key(job.model)
    return model_key(job.start) if isinstance(job, BoostingJob) and job.start else None


class TrustedModels:
    """The models that a job may apply to a site's rows: those in its `folder`, and those in `keys`.

    Anyone can make a model whose categories or splits single out chosen people, so the site must
    have helped to train it, or its owner must have accepted it.
    """

    def __init__(self, folder: Path | None = None, keys: Iterable[str] = ()) -> None:
        self.folder, self.keys = folder, set(keys)
        self._files: dict[tuple[Path, object], str | None] = {}

    def add(self, model: AnyModel) -> None:
        """A file is named by the model's hash, so that none replaces another."""
        if self.folder is None:
            self.keys.add(model_key(model))
            return
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        model.save(path := self.folder / f"model-{model.digest()[:12]}.json")
        log.info("Saved this site's copy of the model as %s.", path)

    def __contains__(self, key: str) -> bool:
        paths = self.folder.glob("*") if self.folder and key not in self.keys else ()
        files = [(path, stamp(path)) for path in paths if path.is_file()]
        newest_first = sorted(files, key=lambda file: file[0].stat().st_mtime, reverse=True)
        return key in self.keys or any(self._key_of(file) == key for file in newest_first)

    def _key_of(self, file: tuple[Path, object]) -> str | None:
        if file not in self._files:
            self._files[file] = None
            with suppress(HedgerowError, OSError):  # the folder has other things too
                self._files[file] = model_key(load_model(file[0]))
        return self._files[file]
