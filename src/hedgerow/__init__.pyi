# The public names. `__init__.py` reads these imports, and makes each when it is first used.

from hedgerow.data.source import Source
from hedgerow.data.study import Study
from hedgerow.errors import (
    ConnectionLostError,
    DataError,
    HedgerowError,
    PolicyError,
    ProtocolError,
    RemoteError,
    SettingError,
)
from hedgerow.estimators.classical import (
    SVC,
    SVR,
    KMeans,
    LinearSVC,
    MiniBatchKMeans,
    MLPClassifier,
    MLPRegressor,
)
from hedgerow.estimators.explaining import explain, predict
from hedgerow.estimators.linear import (
    CoxRegression,
    GammaRegressor,
    LinearRegression,
    LogisticRegression,
    NegativeBinomialRegressor,
    PoissonRegressor,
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
from hedgerow.estimators.scorecard import ScorecardClassifier
from hedgerow.estimators.selection import (
    GridSearchCV,
    RandomizedSearchCV,
    cross_val_score,
    cross_validate,
    leave_site_out,
)
from hedgerow.estimators.trees import (
    BoostingClassifier,
    BoostingRegressor,
    ForestClassifier,
    ForestRegressor,
    TreeClassifier,
    TreeRegressor,
)
from hedgerow.models.chi_squared import ChiSquared
from hedgerow.models.contributions import Contributions
from hedgerow.models.drift import Drift
from hedgerow.models.glm.comparison import likelihood_ratio_test
from hedgerow.models.glm.results import Summary as RegressionSummary
from hedgerow.models.scorecard import Scorecard
from hedgerow.models.validation_tables import Validation
from hedgerow.privacy.accountant import Guarantee
from hedgerow.protocols.horizontal.incidence import Incidence as CumulativeIncidence
from hedgerow.protocols.horizontal.kaplan_meier import Curve as SurvivalCurve
from hedgerow.protocols.scoring.private.answers import Answers as PrivateScores
from hedgerow.report.pages import write_report
from hedgerow.runtime.api import listen, simulate
from hedgerow.runtime.balance import balance
from hedgerow.runtime.coordinator import Federation
from hedgerow.runtime.drift import drift
from hedgerow.runtime.ledger import Statement as LedgerStatement
from hedgerow.runtime.ledger import ledger
from hedgerow.runtime.policy import Policy
from hedgerow.runtime.private_scoring.api import ask_model, deal_for_scoring, offer_model
from hedgerow.runtime.private_scoring.simulation import score_privately
from hedgerow.runtime.screening import Screening, overlap, screen
from hedgerow.runtime.serving.api import serve
from hedgerow.runtime.serving.holder import UnavailableError
from hedgerow.runtime.serving.service import Service
from hedgerow.runtime.statistics import correlations, crosstab, stats
from hedgerow.runtime.survival import cumulative_incidence, kaplan_meier, log_rank
from hedgerow.runtime.tree_files import Chain as TreeChain
from hedgerow.runtime.validation import SiteValidation
from hedgerow.statistics.balance import Balance
from hedgerow.statistics.correlations import Correlations
from hedgerow.statistics.crosstab import CrossTable
from hedgerow.statistics.summary import ColumnSummary
from hedgerow.statistics.summary import Summary as TableSummary
from hedgerow.statistics.table_one import TableOne
from hedgerow.studies.api import audit, compare
from hedgerow.studies.audit.result import Audit
from hedgerow.studies.results import Comparison

__version__: str
__all__ = [
    "SVC",
    "SVR",
    "Audit",
    "Balance",
    "BoostingClassifier",
    "BoostingRegressor",
    "ChiSquared",
    "ColumnSummary",
    "Comparison",
    "ConnectionLostError",
    "Contributions",
    "Correlations",
    "CoxRegression",
    "CrossTable",
    "CumulativeIncidence",
    "DataError",
    "Drift",
    "Federation",
    "ForestClassifier",
    "ForestRegressor",
    "GammaRegressor",
    "GridSearchCV",
    "Guarantee",
    "HedgerowError",
    "KMeans",
    "LedgerStatement",
    "LinearRegression",
    "LinearSVC",
    "LogisticRegression",
    "MLPClassifier",
    "MLPRegressor",
    "MiniBatchKMeans",
    "NegativeBinomialRegressor",
    "PoissonRegressor",
    "Policy",
    "PolicyError",
    "PrivateScores",
    "ProtocolError",
    "RandomizedSearchCV",
    "RegressionSummary",
    "RemoteError",
    "Scorecard",
    "ScorecardClassifier",
    "Screening",
    "Service",
    "SettingError",
    "SiteValidation",
    "Source",
    "Study",
    "SurvivalCurve",
    "TableOne",
    "TableSummary",
    "TreeChain",
    "TreeClassifier",
    "TreeRegressor",
    "UnavailableError",
    "Validation",
    "add_sites",
    "ask_model",
    "audit",
    "balance",
    "combine_trees",
    "compare",
    "correlations",
    "cross_val_score",
    "cross_validate",
    "crosstab",
    "cumulative_incidence",
    "deal_for_scoring",
    "drift",
    "explain",
    "kaplan_meier",
    "leave_site_out",
    "ledger",
    "likelihood_ratio_test",
    "listen",
    "load",
    "log_rank",
    "offer_model",
    "overlap",
    "personalise",
    "predict",
    "refresh_sites",
    "revoke_site",
    "score_privately",
    "screen",
    "serve",
    "simulate",
    "stats",
    "verify_trees",
    "write_report",
    "write_trees",
]
