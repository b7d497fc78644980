"""Train models across organisations on tables that they may not share."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hedgerow.errors import (
    ConnectionLostError,
    DataError,
    HedgerowError,
    PolicyError,
    ProtocolError,
    RemoteError,
    SettingError,
)

if TYPE_CHECKING:
    from hedgerow.data.source import Source
    from hedgerow.data.study import Study
    from hedgerow.estimators.boosting import BoostingClassifier, BoostingRegressor
    from hedgerow.estimators.clustering import KMeans, MiniBatchKMeans
    from hedgerow.estimators.forests import (
        ForestClassifier,
        ForestRegressor,
        TreeClassifier,
        TreeRegressor,
    )
    from hedgerow.estimators.linear import (
        CoxRegression,
        LinearRegression,
        LogisticRegression,
        PoissonRegressor,
        kaplan_meier,
    )
    from hedgerow.estimators.loading import load
    from hedgerow.estimators.membership import (
        add_sites,
        combine_trees,
        personalise,
        refresh_sites,
        revoke_site,
        verify_trees,
        write_trees,
    )
    from hedgerow.estimators.perceptron import MLPClassifier, MLPRegressor
    from hedgerow.estimators.selection import (
        GridSearchCV,
        RandomizedSearchCV,
        cross_val_score,
        cross_validate,
    )
    from hedgerow.estimators.svm import SVC, SVR, LinearSVC
    from hedgerow.report.pages import write_report
    from hedgerow.runtime.api import listen, simulate, stats
    from hedgerow.runtime.ledger import ledger
    from hedgerow.runtime.policy import Policy
    from hedgerow.runtime.private_scoring.api import ask_model, deal_for_scoring, offer_model
    from hedgerow.runtime.private_scoring.rehearsal import score_privately
    from hedgerow.studies.api import compare
    from hedgerow.studies.audit.api import audit

__all__ = [
    "SVC",
    "SVR",
    "BoostingClassifier",
    "BoostingRegressor",
    "ConnectionLostError",
    "CoxRegression",
    "DataError",
    "ForestClassifier",
    "ForestRegressor",
    "GridSearchCV",
    "HedgerowError",
    "KMeans",
    "LinearRegression",
    "LinearSVC",
    "LogisticRegression",
    "MLPClassifier",
    "MLPRegressor",
    "MiniBatchKMeans",
    "PoissonRegressor",
    "Policy",
    "PolicyError",
    "ProtocolError",
    "RandomizedSearchCV",
    "RemoteError",
    "SettingError",
    "Source",
    "Study",
    "TreeClassifier",
    "TreeRegressor",
    "add_sites",
    "ask_model",
    "audit",
    "combine_trees",
    "compare",
    "cross_val_score",
    "cross_validate",
    "deal_for_scoring",
    "kaplan_meier",
    "ledger",
    "listen",
    "load",
    "offer_model",
    "personalise",
    "refresh_sites",
    "revoke_site",
    "score_privately",
    "simulate",
    "stats",
    "verify_trees",
    "write_report",
    "write_trees",
]

# Imported on first use, so that the command line starts at once.
_HOMES = {
    "estimators.boosting": ("BoostingClassifier", "BoostingRegressor"),
    "estimators.forests": (
        "ForestClassifier",
        "ForestRegressor",
        "TreeClassifier",
        "TreeRegressor",
    ),
    "estimators.linear": (
        "CoxRegression",
        "LinearRegression",
        "LogisticRegression",
        "PoissonRegressor",
        "kaplan_meier",
    ),
    "estimators.clustering": ("KMeans", "MiniBatchKMeans"),
    "estimators.perceptron": ("MLPClassifier", "MLPRegressor"),
    "estimators.svm": ("SVC", "SVR", "LinearSVC"),
    "estimators.loading": ("load",),
    "estimators.membership": (
        "add_sites",
        "combine_trees",
        "personalise",
        "refresh_sites",
        "revoke_site",
        "verify_trees",
        "write_trees",
    ),
    "estimators.selection": (
        "GridSearchCV",
        "RandomizedSearchCV",
        "cross_val_score",
        "cross_validate",
    ),
    "runtime.api": ("listen", "simulate", "stats"),
    "report.pages": ("write_report",),
    "studies.api": ("compare",),
    "studies.audit.api": ("audit",),
    "data.source": ("Source",),
    "data.study": ("Study",),
    "runtime.ledger": ("ledger",),
    "runtime.policy": ("Policy",),
    "runtime.private_scoring.api": ("ask_model", "deal_for_scoring", "offer_model"),
    "runtime.private_scoring.rehearsal": ("score_privately",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"hedgerow.{module}"), name)
    raise AttributeError(f"module 'hedgerow' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
