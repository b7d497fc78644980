"""Every model on made-up tables of the kinds that people have, against the pooled tool.

`python -m benchmarks.differential` runs it at length, and the tests run a part of it.
"""

import argparse
import sys
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
import statsmodels.api as sm
import xgboost
from sklearn import cluster, ensemble, metrics, neural_network, preprocessing, svm, tree
from statsmodels.duration.hazard_regression import PHReg

import hedgerow as hr

KINDS = (
    "flags", "categories", "equal rows", "panel", "many levels", "rare outcome", "tiny sites",
    "skewed sites",
)  # fmt: skip
TASKS = ("binary", "amount", "count")
MODELS = ("boosting", "forest", "extra-trees", "tree", "svm", "mlp")
TREES, DEPTH, LEAF = 30, 4, 20
TEST_ROWS = 6000


@dataclass
class Case:
    """`effects` are the true coefficients, by the name that a summary gives them."""

    train: pd.DataFrame
    test: pd.DataFrame
    sites: list[pd.DataFrame]
    effects: pd.Series
    person: str | None

    def federation(self):
        return hr.simulate(self.sites)

    def features(self, frame):
        return frame.drop(columns=["y", "event", "person"], errors="ignore")

    def matrices(self):
        """For the pooled tools: the training rows and the test rows, with 0/1 columns for text."""
        both = _coded(self.features(pd.concat([self.train, self.test])))
        return both[: len(self.train)], both[len(self.train) :]


def make(kind, task, seed):
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    n = {"tiny sites": 240, "rare outcome": 8000, "many levels": 6000}.get(kind, 2400)
    frame = _columns(kind, n + TEST_ROWS, rng)
    coded = _coded(frame)
    effects = pd.Series(
        rng.normal(0, 0.5 if kind != "flags" else 0.8, coded.shape[1]), coded.columns
    )
    score = (coded @ effects).to_numpy()
    score = score - score.mean() - (4.5 if kind == "rare outcome" else 0.5)
    if task == "survival":
        times, ends = rng.exponential(np.exp(-score)), rng.exponential(3, len(frame))
        frame = frame.assign(y=np.minimum(times, ends), event=times <= ends)
    elif task == "binary":
        frame["y"] = (rng.logistic(size=len(frame)) < score).astype(int)
    else:
        frame["y"] = rng.poisson(np.exp(score)) if task == "count" else rng.normal(score)
    if kind == "panel":
        frame["person"] = np.arange(len(frame)) // 6
    train, test = frame[:n], frame[n:]
    edges = {"tiny sites": [3, 15, 40], "skewed sites": [n // 50, n // 5]}.get(kind, [n // 2])
    ordered = train.sort_values("y", kind="stable") if kind == "skewed sites" else train
    sites = [ordered[a:b] for a, b in zip([0, *edges], [*edges, n], strict=True)]
    return Case(train, test, sites, effects, "person" if kind == "panel" else None)


def _columns(kind, n, rng):
    def text(n_levels, chances=None):
        return np.char.mod("c%03d", rng.choice(n_levels, n, p=chances)).astype(object)

    numbers = {"a": rng.normal(size=n), "b": rng.uniform(-2, 2, n).round(1)}
    if kind == "flags":
        columns = {f"flag{i}": (rng.random(n) < 0.1).astype(int) for i in range(8)}
    elif kind == "categories":
        columns = {f"text{size}": text(size) for size in (2, 3, 5, 8)}
    elif kind == "equal rows":
        columns = {"sex": text(2, [0.9, 0.1]), "band": rng.binomial(2, 0.2, n)}
    elif kind == "panel":
        people = {name: values[: n // 6].repeat(6) for name, values in numbers.items()}
        columns = people | {"visit": np.arange(n) % 6 / 2}
    elif kind == "many levels":
        chances = 1 / np.arange(30, 90)
        columns = {"a": numbers["a"], "shop": text(60, chances / chances.sum())}
    else:
        columns = numbers | {"arm": text(2)}
    return pd.DataFrame(columns)


def _coded(frame):
    return pd.get_dummies(frame, prefix_sep="=", drop_first=True, dtype=float).astype(float)


def pair(model, task, seed):
    """Our estimator and the pooled tool's, with like settings. None if there is no such model."""
    side, common = int(task == "binary"), {"random_state": seed}
    criterion = {"criterion": "poisson"} if task == "count" else {}
    if model == "boosting":
        common |= {"n_estimators": TREES, "max_depth": DEPTH, "learning_rate": 0.2}
        loss, objective = {"loss": "poisson"}, {"objective": "count:poisson"}
        ours = (hr.BoostingRegressor, hr.BoostingClassifier)[side]
        theirs = (xgboost.XGBRegressor, xgboost.XGBClassifier)[side]
        return (
            ours(**common, **(loss if criterion else {})),
            theirs(**common, **(objective if criterion else {}), enable_categorical=True, n_jobs=1),
        )
    if model in ("svm", "mlp"):
        if task == "count":
            return None
        if model == "svm":
            return (hr.SVR, hr.SVC)[side](**common), (svm.SVR, svm.SVC)[side]()
        common["hidden_layer_sizes"] = (16,)
        theirs = (neural_network.MLPRegressor, neural_network.MLPClassifier)[side]
        return (hr.MLPRegressor, hr.MLPClassifier)[side](**common), theirs(**common)
    common |= {"min_samples_leaf": LEAF, **criterion}
    if model == "tree":
        theirs = (tree.DecisionTreeRegressor, tree.DecisionTreeClassifier)[side]
        return (hr.TreeRegressor, hr.TreeClassifier)[side](**common), theirs(**common)
    is_extra = model == "extra-trees"
    theirs = [
        (ensemble.RandomForestRegressor, ensemble.RandomForestClassifier),
        (ensemble.ExtraTreesRegressor, ensemble.ExtraTreesClassifier),
    ][is_extra][side]
    ours = (hr.ForestRegressor, hr.ForestClassifier)[side]
    return ours(TREES, extra_trees=is_extra, **common), theirs(TREES, **common)


def check_model(kind, task, model, seed):
    """What is wrong with its mean prediction or its score on new rows, if anything."""
    if (models := pair(model, task, seed)) is None:
        return []
    case, (ours, theirs) = make(kind, task, seed), models
    ours.fit(case.federation(), "y", person=case.person)
    train, test = case.matrices()
    if model == "boosting":
        both = case.features(pd.concat([case.train, case.test]))
        both = both.astype(dict.fromkeys(both.select_dtypes(exclude="number"), "category"))
        train, test = both[: len(train)], both[len(train) :]
    elif model in ("svm", "mlp"):
        train, test = _scaled(case, train, test)
    theirs.fit(train, case.train.y)
    predicted = _predicted(ours, case.features(case.test)), _predicted(theirs, test)
    scores = [_score(task, case.test.y, each) for each in predicted]
    # Two right models differ by chance, and the more so the less there is to learn from.
    evidence = case.train.y.sum() if task != "amount" else len(train)
    chance, faults = 1 / np.sqrt(min(evidence, len(train))), []
    if not scores[0] > scores[1] - 0.02 - chance * (2 if model in ("tree", "svm") else 1):
        faults.append(f"score {scores[0]:.3f} for {scores[1]:.3f}")
    means = [each.mean() for each in predicted]
    unit = case.train.y.std() if task == "amount" else case.train.y.mean()
    is_near = min(abs(means[0] - each) for each in (means[1], case.train.y.mean()))
    if (model, task) != ("svm", "binary") and not is_near < unit * (0.02 + 1.5 * chance):
        faults.append(f"mean {means[0]:.4f} for {means[1]:.4f}")
    return faults


def _scaled(case, train, test):
    numbers = [name for name in train if name in case.train]
    if not numbers:
        return train, test
    scaler = preprocessing.StandardScaler().set_output(transform="pandas").fit(train[numbers])
    return (each.assign(**scaler.transform(each[numbers])) for each in (train, test))


def _predicted(model, rows):
    if isinstance(model, hr.SVC | svm.SVC):
        return model.decision_function(rows)
    return model.predict_proba(rows)[:, 1] if hasattr(model, "classes_") else model.predict(rows)


def _score(task, labels, predicted):
    """AUC, R2, or the share of Poisson deviance explained, which refuses a rate of 0."""
    if task == "binary":
        return metrics.roc_auc_score(labels, predicted)
    return metrics.d2_tweedie_score(labels, predicted, power=int(task == "count"))


def check_clusters(kind, seed):
    case = make(kind, "amount", seed)
    numbers = list(case.features(case.train).select_dtypes("number"))
    if not numbers or len(case.train[numbers].drop_duplicates()) < 10:
        return []
    rows, sites = case.train[numbers], hr.simulate([site[numbers] for site in case.sites])
    centres = hr.KMeans(4, scale=False, random_state=seed).fit(sites).cluster_centers_
    ours = (metrics.pairwise_distances(rows, centres).min(axis=1) ** 2).sum()
    theirs = cluster.KMeans(4, random_state=seed).fit(rows).inertia_
    return [] if ours < 1.15 * theirs else [f"inertia {ours:.0f} for {theirs:.0f}"]


def check_regression(kind, task, seed):
    """What is wrong with the estimates and errors, and for each interval of ours and of the pooled
    tool's whether it covers the true effect."""
    case = make(kind, task, seed)
    rows, labels = case.matrices()[0], case.train.y
    if task == "survival":
        ours = hr.CoxRegression(errors="model")
        ours.fit(case.federation(), "y", event="event", person=case.person)
        theirs = PHReg(labels, rows, case.train.event, ties="efron").fit()
    else:
        model, family = {
            "binary": (hr.LogisticRegression, sm.families.Binomial),
            "amount": (hr.LinearRegression, sm.families.Gaussian),
            "count": (hr.PoissonRegressor, sm.families.Poisson),
        }[task]
        ours = model(errors="model").fit(case.federation(), "y", person=case.person)
        theirs = sm.GLM(labels, rows.assign(constant=1.0), family()).fit()
    summary, faults, covered = ours.summary(), [], []
    # Cox regression groups times, so that each group rests on the floor.
    tolerance = 0.3 if task == "survival" else 0.01
    pooled = zip(case.effects.items(), np.array(theirs.params), np.array(theirs.bse), strict=False)
    for (term, truth), value, error in pooled:
        each = summary[term]
        if not (
            abs(each.coefficient - value) < tolerance * error
            and abs((each.standard_error or 0) / error - 1) < tolerance / 2
        ):
            faults.append(f"{each} for {value:.4f} with an error of {error:.4f}")
        else:
            covered.append((each.low < truth < each.high, abs(value - truth) < 1.96 * error))
    return faults, covered


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    found, covered = {}, {task: [] for task in (*TASKS, "survival")}

    def note(faults, *case):
        found[case] = faults
        for fault in faults:
            print(*case, fault, sep=", ", flush=True)

    for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
        for kind in KINDS:
            note(check_clusters(kind, seed), seed, kind, "kmeans")
            for task, flags in covered.items():
                faults, intervals = check_regression(kind, task, seed)
                note(faults, seed, kind, task, "linear")
                flags += intervals
                for model in MODELS if task in TASKS else ():
                    if pair(model, task, seed):
                        note(check_model(kind, task, model, seed), seed, kind, task, model)
        print(f"Seed {seed} is done.", flush=True)
    for task, flags in covered.items():
        ours, theirs = np.mean(flags, axis=0)
        print(f"{task}: {ours:.1%} of {len(flags):,} intervals cover; pooled, {theirs:.1%}")
    print(f"{sum(map(bool, found.values()))} of {len(found):,} fits differ.")
    sys.exit(any(found.values()))


if __name__ == "__main__":
    main()
