"""`hedgerow.audit`."""

from typing import Any

from hedgerow.data.study import AnyStudy
from hedgerow.errors import SettingError
from hedgerow.estimators.base import Estimator
from hedgerow.runtime.api import Names, Policies, as_names
from hedgerow.runtime.coordinator import Federation
from hedgerow.runtime.sources import named_sources, site_studies, split_texts
from hedgerow.studies.api import are_several
from hedgerow.studies.audit.deployment import open_tables
from hedgerow.studies.audit.result import Audit
from hedgerow.studies.audit.study import run_audit


def audit(
    estimator: Estimator[Any],
    tables: Any,
    label: str | None = None,
    *,
    site_column: str | None = None,
    id: Names = (),
    label_site: str | None = None,
    event: str | None = None,
    sample_weight: str | None = None,
    offset: str | None = None,
    person: str | None = None,
    validation: float | str | None = None,
    drop: Names = (),
    entry: str | None = None,
    study: AnyStudy | None = None,
    subset: str | None = None,
    policy: Policies = None,
) -> Audit:
    """Train as `estimator` would on simulated sites, and try what each party could infer from its
    view. The estimator itself is left as it is.

    `tables` is as for `simulate`, or one table to divide. The sites keep the `study` and the
    `policy`: by default, the job's own roles and a real site's defaults. docs/audit.md explains the
    findings.
    """
    if not isinstance(estimator, Estimator):
        raise SettingError("audit takes one of Hedgerow's estimators, and then the tables.")
    if isinstance(tables, Federation):
        raise SettingError(
            "audit checks guesses against the rows, so give it the tables themselves."
        )
    by_name = Federation([])  # as for any federation, columns are known only by their names
    by_name.id_columns = as_names(id)
    given = tables if site_column or are_several(tables) else [tables]
    sources = named_sources(given, site_column, split_texts(study)) if study else {}
    by_name.study, _ = site_studies(
        study, sources, {}, is_vertical=bool(id), site_column=site_column
    )
    _, job = estimator._job(
        by_name, label, sample_weight, event, offset, person, validation, drop, label_site, entry
    )
    return run_audit(job, *open_tables(job, given, site_column, study, policy, subset))
