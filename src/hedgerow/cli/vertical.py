"""The commands' work with a vertical model, which is a folder of parts."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from hedgerow.cli.display import count, note, progress_bar
from hedgerow.cli.options import Read, Sites, check_output
from hedgerow.data.read import read_table
from hedgerow.data.study import Study
from hedgerow.errors import SettingError
from hedgerow.files import replacing
from hedgerow.outputs import PREDICTIONS
from hedgerow.protocols.scoring.joint import Evaluation, Form, TableForm
from hedgerow.runtime.coordinator import Federation
from hedgerow.runtime.policy import Policy
from hedgerow.runtime.sources import LoadedTable
from hedgerow.runtime.storage import FolderStorage
from hedgerow.runtime.vertical_model import VerticalModel, check_model_folder


def predict(model: VerticalModel, where: Sites, out: Path | None, reasons: int | None) -> None:
    if bool(out) != bool(where.files or not where.federation):
        raise SettingError(
            "Give --out with files. With --federation and no file, predictions go to the label "
            "holder alone."
        )
    if out:
        check_output(out, where.inputs, PREDICTIONS, ids=model.overview.outline.id_columns)
    if where.study and where.files and not where.federation:
        where = _for_applicants(where, Study.of(where.study))
    name = out.name.lower() if out else ""
    endings = [form for form in get_args(TableForm) if name.endswith(f".{form}")]
    with _scored(model, where, endings[0] if endings else "csv", reasons) as result:
        if result and out:
            with replacing(out) as scratch:
                shutil.copyfile(result, scratch)
            note(f"Wrote {out}.")


def evaluate(model: VerticalModel, where: Sites) -> dict[str, float] | None:
    """None for real sites, where the label holder alone gets the metrics."""
    with _scored(model, where, "metrics") as result:
        return Evaluation.load(result).metrics if result else None


def revoke(model_folder: Path, site: str, where: Sites, out: Path) -> None:
    """`where` has the other sites, with their training tables."""
    model = VerticalModel.load(model_folder)
    outline = model.overview.outline
    job = model.revoking(site)
    check_output(out, [model_folder], None)
    check_model_folder(out)
    remaining = [name for name in outline.sites if name != site]
    with (
        tempfile.TemporaryDirectory(prefix="hedgerow-") as folder,
        _open(where, model, remaining, job.text_columns(), Path(folder)) as sites,
        progress_bar("Regrowing") as progress,
    ):
        model.revoke(site, sites, progress).save(out)
    n_regrown = sum(outline.sites.index(site) in tree for tree in outline.trees)
    trees = count(len(outline.trees), "tree")
    print(f"Revoked {site!r}, and regrew what used its columns in {n_regrown:,} of {trees}.")
    print(f"Saved {out}.")


def _for_applicants(where: Sites, whole: Study) -> Sites:
    """With the part of the study that concerns the files, which need not have a label."""
    policy = Policy.of(where.policy)
    tables = (LoadedTable(where.read.of(file), policy)(()) for file in where.files or ())
    study: Any = whole.within([name for table in tables for name in table.names])
    return replace(where, study=study)


@contextmanager
def _scored(
    model: VerticalModel, where: Sites, form: Form, reasons: int | None = None
) -> Iterator[Path | None]:
    outline = model.overview.outline
    with tempfile.TemporaryDirectory(prefix="hedgerow-") as folder:
        with (
            _open(where, model, outline.sites, outline.id_columns, Path(folder)) as sites,
            progress_bar("Scoring") as progress,
        ):
            scored = model.score(sites, form, progress, reasons)
        overlap = scored.overlap
        note(f"Scored {count(overlap.common, 'id')} that every site has.")
        for site, n_ids in overlap.ids.items():
            if lacking := n_ids - overlap.common:
                lacked = f"{count(lacking, 'id')} at {site!r} that another site lacks"
                note(f"No joint score for {lacked}.")
        if (
            form != "metrics"
            and getattr(model.parts.get(scored.site), "own", None)
            and overlap.common < overlap.ids[scored.site]
        ):
            note(f"Those at {scored.site!r} have a score from its own columns: see `source`.")
        vault = sites.vaults.get(scored.site)
        if not isinstance(vault, FolderStorage):
            note(f"Site {scored.site!r} has the result, in {scored.name}.")
            yield None
            return
        yield vault.folder / scored.name
        vault.discard(scored.name)


def _open(
    where: Sites, model: VerticalModel, sites: list[str], as_text: Sequence[str], folder: Path
) -> Federation:
    names = (
        sites_of(where.files, where.read, model, sites)
        if where.files and not where.federation
        else None
    )
    id_columns = model.overview.outline.id_columns
    return where.open(as_text, id_columns=id_columns, folder=folder, names=names)


def sites_of(
    files: Sequence[Path], read: Read, model: VerticalModel, sites: list[str]
) -> list[str]:
    """Whose each file is: by its name, or else by its columns."""
    if absent := [site for site in sites if site not in model.parts]:
        raise SettingError(f"The folder has no part for {absent[0]!r}. Use --federation.")
    if len(files) != len(sites):
        raise SettingError(f"Give one file for each of the sites {', '.join(sites)}.")
    if sorted(file.stem for file in files) == sorted(sites):
        return [file.stem for file in files]
    fitting = [
        {site for site in sites if all(f.name in table for f in model.parts[site].features)}
        for table in (read_table(read.of(file)) for file in files)
    ]
    for _ in sites:  # a file that fits one site alone rules that site out for the others
        settled = {site for owners in fitting if len(owners) == 1 for site in owners}
        fitting = [owners if len(owners) == 1 else owners - settled for owners in fitting]
    names = [min(owners) for owners in fitting if len(owners) == 1]
    if sorted(names) != sorted(sites):
        raise SettingError(
            "The files' columns do not show which is whose. Name the files after the sites: "
            f"{', '.join(sites)}."
        )
    return names
