"""A vertical model as the coordinator's user has it: its summary, and any simulated sites' parts.

Whatever its kind, a part has `outline`, `site`, `features`, `text_columns` and `label`, which is
None or has a `target` and a `loss`.
"""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import UNSET

from hedgerow.data.table import fold
from hedgerow.errors import DataError, SettingError
from hedgerow.files import PathLike, replacing_folder
from hedgerow.models.contributions import check_reasons
from hedgerow.models.fitted import load_model
from hedgerow.models.vertical.label_led import LabelLedOverview, LabelLedPart
from hedgerow.models.vertical.linear import LinearPart, LinearSummary, open_linear
from hedgerow.models.vertical.sealed import EnsembleSummary, Part, open_model, part_name
from hedgerow.protocols.scoring.joint import Form, JointScoringJob
from hedgerow.protocols.scoring.label_led import LabelLedScoringJob
from hedgerow.protocols.scoring.regression import LinearScoringJob
from hedgerow.protocols.scoring.sealed import SealedScoringJob
from hedgerow.protocols.vertical.alignment import Overlap
from hedgerow.protocols.vertical.job import SealedJob
from hedgerow.runtime.coordinator import Federation
from hedgerow.stored import format_of, read_any

OVERVIEW_FILE = "coordinator.json"


class Kind(NamedTuple):
    """A kind of vertical model: its two files, how it is scored, and how it is opened."""

    overview: Any
    part: Any
    scoring: type[JointScoringJob]
    open: Callable[..., Any]  # (parts by site, overview or None) -> the ordinary model


KINDS = [
    Kind(EnsembleSummary, Part, SealedScoringJob, open_model),
    Kind(LinearSummary, LinearPart, LinearScoringJob, open_linear),
    Kind(LabelLedOverview, LabelLedPart, LabelLedScoringJob, open_model),
]


@dataclass(frozen=True)
class Scored:
    """Where a joint prediction left its result."""

    overlap: Overlap
    site: str
    name: str  # in that site's vault


@dataclass(frozen=True)
class VerticalModel:
    """A model whose splits or coefficients are divided among the sites that trained it.

    An estimator that is fitted on sites matched by an id has one as its `model_`.

    Parameters
    ----------
    overview : VerticalSummary
        What the coordinator knows: the public structure, and figures from training.
    parts : mapping of str to part
        By site, the parts that are on this machine. Real sites keep their own.

    Examples
    --------
    >>> vertical = hr.simulate(["bank.csv", "telco.csv"], id="customer")
    >>> model = hr.BoostingClassifier(2, max_depth=2).fit(vertical, "default").model_
    >>> model.save("shared-model")
    >>> sorted(type(model).load("shared-model").parts)
    ['bank', 'telco']
    """

    overview: Any
    parts: Mapping[str, Any]

    @classmethod
    def collect(cls, overview: Any, sites: Federation) -> "VerticalModel":
        """The model that a job has just trained.

        Parameters
        ----------
        overview : VerticalSummary
            The job's result.
        sites : Federation
            The sites that ran it. The parts of those on this machine are collected.
        """
        name, kind = part_name(overview.outline.name), _kind_of(overview)
        parts = {site: vault.get(name, kind.part) for site, vault in sites.vaults.items()}
        return cls(overview, {site: part for site, part in parts.items() if part})

    @classmethod
    def load(cls, folder: PathLike) -> "VerticalModel":
        """Read what `save` wrote.

        Parameters
        ----------
        folder : path
            With ``coordinator.json``, and any sites' parts.

        Raises
        ------
        DataError
            If a file is missing or damaged, or the files are from different models.
        """
        return cls(load_overview(folder), _load_parts(folder))

    def __post_init__(self) -> None:
        if any(part.outline != self.overview.outline for part in self.parts.values()):
            raise DataError(f"The parts and {OVERVIEW_FILE} are from different models.")

    def save(self, folder: PathLike) -> None:
        """Write ``coordinator.json``, and ``SITE.json`` for each part that is here.

        Parameters
        ----------
        folder : path
            It is replaced whole, so it must be new, empty or an earlier vertical model.
        """
        check_model_folder(Path(folder))
        if any(f"{site}.json".lower() == OVERVIEW_FILE for site in self.parts):
            raise SettingError(f"A site's part would replace {OVERVIEW_FILE}. Rename the site.")
        with replacing_folder(folder) as scratch:
            self.overview.save(scratch / OVERVIEW_FILE)
            for site, part in self.parts.items():
                part.save(scratch / f"{site}.json")

    @property
    def label(self) -> Any:
        """The target and the loss, or None if the label holder's part is not here."""
        return next((part.label for part in self.parts.values() if part.label), None)

    @property
    def notes(self) -> list[str]:
        """What the user should be told of training, such as the epsilon that it spent."""
        return list(self.overview.details.get("notes", ()))

    def part_of(self, site: str) -> Any:
        """One site's own splits or coefficients.

        Parameters
        ----------
        site : str
            The site's name.

        Raises
        ------
        SettingError
            If the model has no such site, or its part is not on this machine.
        """
        if site not in (sites := self.overview.outline.sites):
            raise SettingError(f"The model has no site {site!r}, only {', '.join(sites)}.")
        if site not in self.parts:
            raise SettingError(f"The part of {site!r} is not here. A real site keeps its own.")
        return self.parts[site]

    def open(self) -> Any:
        """Join all the parts into an ordinary model, which shows every site's splits or weights.

        Raises
        ------
        DataError
            If a site's part is not on this machine.
        """
        return _kind_of(self.overview).open(self.parts, self.overview)

    def score(
        self,
        sites: Federation,
        form: Form,
        progress: Callable[[int, int], None] | None = None,
        reasons: int | None = None,
    ) -> Scored:
        """Jointly score the ids that all the sites have. The label holder alone gets the result,
        with its own model's predictions for its other rows.

        Parameters
        ----------
        sites : Federation
            The sites that trained the model, with the rows to score.
        form : {"csv", "csv.gz", "tsv", "parquet", "npy", "metrics"}
            What the label holder stores: a table of ids and predictions, an array of predictions,
            or metrics against its labels.
        progress : callable, optional
            Takes the rows done and their total.
        reasons : int, optional
            How many reason codes to add to each prediction.

        Returns
        -------
        Scored
            How many ids matched, and the site and the file that have the result.

        Raises
        ------
        PolicyError
            If a site's policy refuses, or the rows would pass one of its caps.
        """
        outline = self.overview.outline
        if reasons is not None:
            check_reasons(reasons)
            if form == "metrics":
                raise SettingError("Reasons go with predictions, and not with metrics.")
        self._distribute_parts(sites)
        job = _kind_of(self.overview).scoring(
            model=outline.name,
            id_columns=sites.id_columns or outline.id_columns,
            result=secrets.token_hex(8),
            form=form,
            outline=outline,
            reasons=int(reasons) if reasons else UNSET,
            sizes=getattr(self.overview, "rows", UNSET) if reasons else UNSET,
        )
        overlap = sites.run(job, progress=progress).result
        return Scored(overlap, outline.label_site, job.result_name)

    def revoking(self, site: str) -> SealedJob:
        """The job that `revoke` runs.

        Parameters
        ----------
        site : str
            The site to remove.
        """
        if not isinstance(self.overview, EnsembleSummary):
            raise SettingError(
                "A site can be revoked only from a sealed forest. Train again without the site."
            )
        return SealedJob.revoking(self.overview.outline, site)

    def revoke(
        self, site: str, sites: Federation, progress: Callable[[int, int], None] | None = None
    ) -> "VerticalModel":
        """A new sealed forest without one site, which the others make from their training tables.

        Parameters
        ----------
        site : str
            The site to remove. It cannot be the label holder, and two sites must remain.
        sites : Federation
            All the model's other sites.
        progress : callable, optional
            Takes the trees done and their total.

        Raises
        ------
        SettingError
            If the model is not a sealed forest, or the site cannot be removed.
        """
        job = self.revoking(site)
        job.check_sites(sites.names)
        if list(map(fold, sites.id_columns)) not in ([], list(map(fold, job.id_columns))):
            raise SettingError(f"The model's rows were matched by {', '.join(job.id_columns)}.")
        self._distribute_parts(sites)
        return VerticalModel.collect(sites.run(job, progress=progress).result, sites)

    def _distribute_parts(self, sites: Federation) -> None:
        """Simulated sites get their parts from here."""
        for site, vault in sites.vaults.items():
            if site in self.parts:
                vault.put(part_name(self.overview.outline.name), self.parts[site])


def open_folder(folder: PathLike) -> Any:
    """The ordinary model that a folder of parts makes, with or without the overview."""
    if Path(folder, OVERVIEW_FILE).exists():
        return VerticalModel.load(folder).open()
    parts = _load_parts(folder)
    if not parts or len({part.outline.digest() for part in parts.values()}) > 1:
        raise DataError(f"{folder} must hold the parts of one vertical model.")
    return _kind_of(next(iter(parts.values()))).open(parts, None)


def check_model_folder(folder: Path) -> None:
    """Saving replaces the whole folder, so it must hold nothing but an earlier model."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise SettingError(f"A vertical model is a folder, but {folder} is a file.")
    names = {path.name for path in folder.iterdir()}
    if OVERVIEW_FILE in names:
        parts = names & {f"{site}.json" for site in load_overview(folder).outline.sites}
        names -= {OVERVIEW_FILE, *(name for name in parts if _is_part(folder / name))}
    if names:
        raise SettingError(
            f"{folder} holds other files, such as {min(names)}. Choose a new folder."
        )


def load_any(path: PathLike) -> Any:
    """An ordinary model, one site's part, or the ordinary model that a folder of parts makes."""
    if not Path(path).is_dir():
        return load_part(path) if _is_part(path) else load_model(path)
    try:
        return open_folder(path)
    except DataError as error:
        here = [file for file in sorted(Path(path).glob("*.json")) if _has_table(file)]
        hint = f" For one site's own table, give its part: {here[0]}." if here else ""
        raise DataError(f"{error}{hint}") from None


def load_part(path: PathLike) -> Any:
    return read_any(path, *(kind.part for kind in KINDS))


def load_overview(folder: PathLike) -> Any:
    if not Path(folder, OVERVIEW_FILE).exists():
        raise DataError(
            f"{folder} has no {OVERVIEW_FILE}. Give a model's file, or the folder that the "
            "coordinator saved a vertical model in."
        )
    return read_any(Path(folder, OVERVIEW_FILE), *(kind.overview for kind in KINDS))


def _has_table(path: Path) -> bool:
    """Whether it is one site's part of a regression or a scorecard."""
    part = load_part(path) if _is_part(path) else None
    return isinstance(part, LinearPart) or bool(getattr(part, "gaps", None))


def _is_part(path: PathLike) -> bool:
    return format_of(path) in [kind.part.FORMAT for kind in KINDS]


def _kind_of(content: Any) -> Kind:
    return next(kind for kind in KINDS if type(content) in (kind.overview, kind.part))


def _load_parts(folder: PathLike) -> dict[str, Any]:
    paths = [path for path in sorted(Path(folder).glob("*.json")) if path.name != OVERVIEW_FILE]
    return {part.site: part for part in map(load_part, paths)}
