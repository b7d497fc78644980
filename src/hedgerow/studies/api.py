"""`hedgerow.compare`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

from sklearn.base import clone

from hedgerow.data.roles import Roles
from hedgerow.data.source import Source
from hedgerow.data.study import Study
from hedgerow.errors import SettingError
from hedgerow.estimators.base import Estimator
from hedgerow.estimators.inputs import column_names
from hedgerow.models.settings import checked
from hedgerow.runtime.api import Names, as_names
from hedgerow.runtime.coordinator import Federation
from hedgerow.runtime.sampling import tables_under_study, with_study_schema
from hedgerow.runtime.sources import named_sources, split_texts
from hedgerow.studies.comparison import run_comparison
from hedgerow.studies.plan import Plan
from hedgerow.studies.results import Comparison
from hedgerow.studies.variants import Recipe


def compare(
    estimator: Estimator[Any],
    tables: Any,
    label: str,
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
    study: Any = None,
    subset: str | None = None,
    progress: Callable[[int, int], None] | None = None,
    **plan: Any,
) -> Comparison:
    """Hold out test rows, then train as `estimator` would: at each site alone, on the pooled rows,
    and federated in each way that suits. The estimator itself is left as it is.

    `tables` and `study` are as for `simulate`, or there is one table to `divide`. The other options
    are `divide`, `n_sites`, `concentration`, `test_share`, `metric`, `variants`, `epsilons`,
    `dropouts`, `bandwidth`, `latency`, `time_limit` and `seed`; docs/compare.md explains them.
    """
    if not isinstance(estimator, Estimator) or estimator._model_name() == "kmeans":
        raise SettingError("compare takes one of Hedgerow's estimators that predicts a label.")
    if isinstance(tables, Federation):
        raise SettingError("compare holds out and pools rows, so give it the tables themselves.")
    if id and site_column:
        raise SettingError("A site column divides rows among sites, and does not go with an id.")
    design = checked(Plan, plan)
    by_name = Federation([])  # as for any federation, columns are known only by their names
    columns = {"label": label, "event": event, "weight": sample_weight, "person": person}
    columns |= {} if offset is None else {"offset": offset}
    others = {
        "validation": estimator._validation(validation),
        "drop": as_names(drop),
        "categorical": column_names(estimator.categorical_features, by_name),
    }
    roles = checked(Roles, columns | others)
    given = [tables] if design.divide and not (site_column or are_several(tables)) else tables
    sources = tables_under_study(
        named_sources(given, site_column, [*roles.text_columns, *split_texts(study)]),
        study,
        roles,
        id_columns=as_names(id),
        label_site=label_site,
        subset=subset,
        site_column=site_column,
    )
    sample = design.sample(sources, roles, as_names(id), label_site)
    recipe = _recipe(estimator, by_name, roles)
    if study is not None and not id:
        recipe = replace(recipe, values=with_study_schema(recipe.values, Study.of(study), False))
    return run_comparison(recipe, sample, design, progress)


def are_several(tables: Any) -> bool:
    """One table, too, may be a mapping or a list: of its columns, or of its rows."""
    if not isinstance(tables, Mapping | list | tuple):
        return False
    first = next(iter(tables.values() if isinstance(tables, Mapping) else tables), None)
    return (
        isinstance(first, str | PathLike | Mapping | Source)
        or len(getattr(first, "shape", ())) == 2
    )


def _recipe(estimator: Estimator[Any], sites: Federation, roles: Roles) -> Recipe:
    """An estimator passes on other settings under an epsilon than without one."""

    def values(**parameters: Any) -> Mapping[str, Any]:
        return clone(estimator).set_params(**parameters)._values(sites, roles)

    plain, private = values(), None
    if "schema" in estimator.get_params():
        plain = {**values(epsilon=None), "epsilon": estimator.get_params()["epsilon"]}
        private = values(epsilon=1.0)
    return Recipe(estimator._model_name(), plain, estimator._task(), estimator._aliases, private)
