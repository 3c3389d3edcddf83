"""The features that the sweep times. Each takes `Data` and gives a `Match`, or None if it does not apply."""

import pickle
import tempfile
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
import statsmodels.api as sm
from scipy import special
from sklearn import linear_model as sk
from sklearn import metrics as sk_metrics
from sklearn.compose import make_column_transformer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.utils.class_weight import compute_sample_weight

import fastlogreg
from bench import reference
from bench.measure import Call
from bench.sweep_inputs import Data
from bench.workloads import Workload
from fastlogreg import Encoder, LogisticRegression, LogisticRegressionCV, metrics

# The yardstick of a feature that no peer has.
PLAIN = "our plain fit"
# Peers that build a Hessian are tried up to this many coefficients.
NEWTON_LIMIT = 600
# Models that are only there to predict with are fitted to a loose tolerance.
ROUGH = {"tol": 1e-2, "max_iter": 3}
CS = np.geomspace(1e-3, 1, 4)
BATCHES = 8


@dataclass(frozen=True)
class Match:
    ours: Call
    peers: dict[str, Call]
    objective: Callable[[Any], float] | None = None  # of what either side's call returns


@dataclass(frozen=True)
class Feature:
    match: Callable[[Data], Match | None]
    inputs: tuple[str, ...] = ("shape", "X", "y")  # see `Input.varies`
    patience: float = 1  # multiplies the time allowed


def one_hot(data: Data) -> Any:
    encoder = OneHotEncoder(handle_unknown="ignore")
    return make_column_transformer(
        (encoder, list(data.categories)), remainder=FunctionTransformer(np.asarray)
    )


def our_fit(data: Data, **params: Any) -> Call:
    return partial(LogisticRegression(**params).fit, data.X, data.y, data.weights)


def peer_fit(data: Data, model: Any) -> Call:
    if data.categories:
        return partial(Pipeline([("encode", one_hot(data)), ("model", model)]).fit, data.X, data.y)
    return partial(model.fit, data.X, data.y, sample_weight=data.weights)


def is_small(data: Data) -> bool:
    return data.X.shape[1] * (data.n_classes - 1) <= NEWTON_LIMIT


def objective(data: Data, params: dict[str, Any], model: Any) -> float:
    """From the model's own margins, since each library orders its encoded columns in its own way."""
    margins = model.decision_function(data.X).reshape(len(data.y), -1)
    weights = compute_sample_weight(params.get("class_weight"), data.codes)
    rows = Workload(
        margins, data.codes, np.inf, 0, weights if data.weights is None else weights * data.weights
    )
    coef, ratio = (model[-1] if isinstance(model, Pipeline) else model).coef_, params.get("l1_ratio", 0)
    penalty = (ratio * np.abs(coef) + (1 - ratio) / 2 * np.square(coef)).sum(dtype=np.float64)
    return reference.objective(rows, np.eye(margins.shape[1]), 0) + penalty


def fit(data: Data, solver: str = "auto", **params: Any) -> Match | None:
    if "class_weight" in params and data.weights is not None:
        return None  # `objective` balances rows, not weights
    if solver == "sgd" or 0 < params.get("l1_ratio", 0) < 1:
        solvers = ["saga"]
    elif "l1_ratio" in params:
        solvers = ["liblinear" if data.n_classes == 2 else "saga"]
    else:
        solvers = ["lbfgs", "newton-cholesky"][: 1 + is_small(data)]
    peers = {name: peer_fit(data, sk.LogisticRegression(solver=name, **params)) for name in solvers}
    return Match(our_fit(data, solver=solver, **params), peers, partial(objective, data, params))


def option(make: Callable[[int], dict[str, Any]], data: Data) -> Match:
    return Match(our_fit(data, **make(data.X.shape[1])), {PLAIN: our_fit(data)})


def offset(data: Data) -> Match:
    shape = len(data.y) if data.n_classes == 2 else (len(data.y), data.n_classes)
    offsets = np.random.default_rng(0).normal(0, 0.3, shape)
    return Match(partial(our_fit(data), offset=offsets), {PLAIN: our_fit(data)})


def trials(data: Data) -> Match | None:
    if data.n_classes > 2:
        return None
    counts = 1 + np.arange(len(data.y)) % 5
    successes = np.random.default_rng(0).binomial(counts, 0.1 + 0.8 * data.codes)
    call = partial(LogisticRegression().fit, data.X, successes, data.weights, trials=counts)
    return Match(call, {PLAIN: our_fit(data)})


def batches_of(data: Data) -> list[tuple[Any, Any, dict[str, Any]]]:
    X, step = data.X, -(-len(data.y) // BATCHES)
    cuts = [slice(start, start + step) for start in range(0, len(data.y), step)]
    parts = [X.tocsr()[cut].asformat(X.format) if sp.issparse(X) else X[cut] for cut in cuts]
    weights = [None if data.weights is None else data.weights[cut] for cut in cuts]
    return [(X, data.y[cut], {"sample_weight": w}) for X, cut, w in zip(parts, cuts, weights, strict=True)]


def fit_batches(data: Data) -> Match:
    batches = batches_of(data)
    return Match(partial(LogisticRegression().fit_batches, lambda: batches), {PLAIN: our_fit(data)})


def partial_fit(data: Data) -> Match:
    batches, classes = batches_of(data), np.unique(data.y)

    def stream(make: Call, encoder: Any = None) -> Any:
        model = make()
        for X, y, keywords in batches:
            model.partial_fit(encoder.transform(X) if encoder else X, y, classes, **keywords)
        return Pipeline([("encode", encoder), ("model", model)]) if encoder else model

    encoder = one_hot(data).fit(batches[0][0]) if data.categories else None
    peer = partial(stream, partial(sk.SGDClassifier, "log_loss", alpha=1 / len(data.y)), encoder)
    return Match(partial(stream, LogisticRegression), {"SGDClassifier": peer}, partial(objective, data, {}))


def cross_validation(data: Data) -> Match:
    params = {"Cs": CS, "cv": 3, "scoring": "neg_log_loss"}
    ours = partial(LogisticRegressionCV(**params).fit, data.X, data.y, data.weights)
    return Match(ours, {"lbfgs": peer_fit(data, sk.LogisticRegressionCV(**params))})


def path(data: Data) -> Match:
    fits = [our_fit(data, C=C, l1_ratio=1) for C in CS]
    ours = partial(fastlogreg.regularization_path, data.X, data.y, Cs=CS, sample_weight=data.weights)
    return Match(ours, {f"{PLAIN} at each C": lambda: [call() for call in fits]})


def summary(data: Data) -> Match | None:
    """With the fit, which statsmodels does not offer apart."""
    if not is_small(data) or len(data.y) < 10 * data.X.shape[1]:
        return None
    plain = our_fit(data, penalty=None)

    def ours() -> Any:
        weighting = {} if data.weights is None else {"sample_weight": data.weights, "weight_type": "sampling"}
        return plain().summary(data.X, data.y, **weighting)

    def peer() -> Any:
        X = sm.add_constant(data.X.toarray() if sp.issparse(data.X) else np.asarray(data.X, float))
        return (sm.Logit if data.n_classes == 2 else sm.MNLogit)(data.codes, X).fit(disp=0).bse

    return Match(
        ours, {PLAIN: plain} if data.categories or data.weights is not None else {"statsmodels": peer}
    )


@lru_cache(maxsize=8)
def models(data: Data) -> tuple[Any, Any]:
    """Ours and scikit-learn's."""
    return our_fit(data, **ROUGH)(), peer_fit(data, sk.LogisticRegression(**ROUGH))()


def method(name: str, data: Data) -> Match:
    arguments = (data.X, data.y) if name == "score" else (data.X,)
    ours, peer = (partial(getattr(model, name), *arguments) for model in models(data))
    return Match(ours, {"scikit-learn": peer})


def sparsify(data: Data) -> Match:
    """Predicting from coefficients of which one in ten is left."""
    ours, peer = deepcopy(models(data))
    for model in (ours, peer[-1] if data.categories else peer):
        model.coef_[:, np.arange(model.coef_.shape[1]) % 10 > 0] = 0
        model.sparsify()
    return Match(partial(ours.predict_proba, data.X), {"scikit-learn": partial(peer.predict_proba, data.X)})


def save_and_load(data: Data) -> Match:
    ours, peer = models(data)

    def round_trip(save: Callable[[Path], Any], load: Callable[[Path], Any]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            save(Path(folder, "model"))
            load(Path(folder, "model"))

    pickling = lambda file: file.write_bytes(pickle.dumps(peer)), lambda file: pickle.loads(file.read_bytes())
    return Match(partial(round_trip, ours.save, fastlogreg.load), {"pickle": partial(round_trip, *pickling)})


def encode(name: str, data: Data) -> Match | None:
    if not data.categories:
        return None
    ours, peer = (partial(getattr(e.fit(data.X), name), data.X) for e in (Encoder(), one_hot(data)))
    return Match(ours, {"OneHotEncoder": peer})


def metric(ours: Callable[..., Any], peer: Callable[..., Any], of_labels: bool, data: Data) -> Match | None:
    if ours is metrics.roc_curve and data.n_classes > 2:
        return None
    noise = np.random.default_rng(0).standard_normal((len(data.y), data.n_classes))
    guess = special.softmax(noise + np.eye(data.n_classes)[data.codes], axis=1)
    classes = np.unique(data.y)
    guess = classes[guess.argmax(axis=1)] if of_labels else guess[:, 1].copy() if len(classes) == 2 else guess
    if ours is metrics.roc_curve:
        peer = partial(peer, pos_label=classes[1])
    calls = [partial(function, data.y, guess, sample_weight=data.weights) for function in (ours, peer)]
    return Match(calls[0], {"scikit-learn": calls[1]})


def loss_and_gradient(data: Data) -> Match | None:
    if data.is_frame:
        return None
    coef = np.random.default_rng(0).normal(
        0, 0.1, (data.n_classes if data.n_classes > 2 else 1, data.X.shape[1])
    )
    ours = partial(fastlogreg.loss_and_gradient, data.X, data.codes, coef, sample_weight=data.weights)
    rows = Workload(data.X, data.codes, sample_weight=data.weights)
    return Match(ours, {"NumPy": partial(reference.loss_and_gradient, rows, coef, 0)})


def elementwise(ours: Callable[..., Any], peer: Callable[..., Any], data: Data) -> Match | None:
    return (
        Match(partial(ours, data.X), {"SciPy": partial(peer, data.X)}) if type(data.X) is np.ndarray else None
    )


OPTIONS = {
    "bounds": lambda p: {"bounds": (0, None)},
    "penalty_factor": lambda p: {"penalty_factor": np.linspace(0, 2, p)},
    "standardize": lambda p: {"standardize": True},
}
METHODS = ("predict", "predict_proba", "predict_log_proba", "decision_function", "score")
# scikit-learn's function, and whether it takes labels or probabilities.
METRICS = {
    "confusion_matrix": (sk_metrics.confusion_matrix, True),
    "accuracy": (sk_metrics.accuracy_score, True),
    "report": (sk_metrics.precision_recall_fscore_support, True),
    "log_loss": (sk_metrics.log_loss, False),
    "roc_auc": (partial(sk_metrics.roc_auc_score, multi_class="ovr"), False),
    "roc_curve": (sk_metrics.roc_curve, False),
}
NOT_X, NOT_Y = ("shape", "y"), ("shape", "X")
FEATURES = {
    "fit_l2": Feature(fit, patience=100),
    "fit_l1": Feature(partial(fit, l1_ratio=1), NOT_Y),
    "fit_elastic_net": Feature(partial(fit, l1_ratio=0.5), NOT_Y),
    "fit_sgd": Feature(partial(fit, solver="sgd")),
    "class_weight": Feature(partial(fit, class_weight="balanced")),
    **{name: Feature(partial(option, make), NOT_Y) for name, make in OPTIONS.items()},
    "offset": Feature(offset, NOT_Y),
    "trials": Feature(trials, NOT_Y),
    "partial_fit": Feature(partial_fit),
    "fit_batches": Feature(fit_batches),
    "cross_validation": Feature(cross_validation),
    "path": Feature(path, NOT_Y),
    "summary": Feature(summary),
    **{name: Feature(partial(method, name)) for name in METHODS},
    "sparsify": Feature(sparsify, NOT_Y),
    "save_and_load": Feature(save_and_load),
    **{f"encoder_{name}": Feature(partial(encode, name)) for name in ("fit_transform", "transform")},
    **{
        name: Feature(partial(metric, getattr(metrics, name), *peer), NOT_X) for name, peer in METRICS.items()
    },
    "loss_and_gradient": Feature(loss_and_gradient),
    "sigmoid": Feature(partial(elementwise, fastlogreg.sigmoid, special.expit), NOT_Y),
    "log_sigmoid": Feature(partial(elementwise, fastlogreg.log_sigmoid, special.log_expit), NOT_Y),
}
