"""scikit-learn's one-against-the-rest interface, on `fit_many`."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from fastlogreg.compat import ClassifierMixin, NotFittedError
from fastlogreg.deferred import is_sparse_matrix, sp, special
from fastlogreg.design.best_classes import best_class, map_tiles
from fastlogreg.estimators.logistic import LogisticRegression
from fastlogreg.inputs.batch import check_batch
from fastlogreg.inputs.classes import class_sizes, refuse_one_class
from fastlogreg.inputs.containers import refuse_dask
from fastlogreg.kernels.arguments import MARGINS
from fastlogreg.many.entry import fit_keyed
from fastlogreg.many.models import ManyModels, unfitted_copy
from fastlogreg.pickling import VersionedEstimator, public
from fastlogreg.problem import check_outcomes, check_size


@public
class OneVsRestClassifier(ClassifierMixin, VersionedEstimator):
    """A two-class model for each class of y, or for each column of a 0/1 matrix of labels.

    Parameters
    ----------
    estimator : LogisticRegression
        In its `class_weight`, 1 stands for the class or label, and 0 for the rest.
    n_jobs : int, default=None
    verbose : int, default=0
        If they are given, these replace the estimator's.

    Attributes
    ----------
    models_ : ManyModels
    estimators_ : list of LogisticRegression
        Copies, which are made at each use.
    classes_, n_classes_, multilabel_, feature_names_in_, n_features_in_
    """

    def __init__(self, estimator: LogisticRegression, *, n_jobs: int | None = None, verbose: int = 0) -> None:
        self.estimator = estimator
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to labels of shape (n_samples,), or to a dense or sparse 0/1 matrix with a column for each."""
        model = unfitted_copy(self.estimator)
        model.n_jobs = model.n_jobs if self.n_jobs is None else self.n_jobs
        model.verbose = self.verbose or model.verbose
        refuse_dask(X, "OneVsRestClassifier", "Load it first.")
        shape = y.shape if hasattr(y, "shape") else np.shape(np.asarray(y, object))
        is_multilabel = len(shape) == 2 and (shape[1] > 1 or is_sparse_matrix(y))
        if len(shape) == 1 and shape[0] and isinstance(y, list) and isinstance(y[0], list | tuple | set):
            raise ValueError(
                "y holds a list of labels for each row. Pass a 0/1 matrix, as from MultiLabelBinarizer."
            )
        if is_multilabel:
            classes = np.arange(shape[1])
            models = fit_keyed(model, X, y, sample_weight=sample_weight)
        else:
            classes, indicators = one_hot(X, y, sample_weight)
            models = fit_keyed(
                model, X, indicators, sample_weight=sample_weight, keys=classes[-indicators.shape[1] :]
            )
        self.models_ = models
        self.classes_ = classes
        self.multilabel_ = is_multilabel
        self._sparse_type = (
            (sp.csr_array if isinstance(y, sp.sparray) else sp.csr_matrix).__name__
            if is_sparse_matrix(y)
            else ""
        )
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """The log-odds of each class or label against the rest. Two classes have those of the second only."""
        margins = self._fitted().decision_function(X)
        return margins[:, 0] if self._is_binary else margins

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each label. Those of classes are scaled to add up to 1."""
        models = self._fitted()
        if self.multilabel_:
            return models.predict_proba(X)
        margins = models.decision_function(X)
        if self._is_binary:
            return special.expit(margins * [-1, 1])
        return special.softmax(special.log_expit(margins), axis=1)

    def predict(self, X: Any) -> Any:
        """The most probable class, or a 0/1 matrix of labels, which is sparse if y was."""
        refuse_dask(X, "OneVsRestClassifier", "Predict each block by itself.")
        models = self._fitted()
        scoring = models._scoring(X, None)
        if not self.multilabel_:
            return self.classes_.take(best_class(scoring, models.n_jobs))
        if not self._sparse_type:
            return np.concatenate(
                map_tiles(lambda margins: margins > 0, scoring, MARGINS, models.n_jobs), dtype=int
            )
        kind = getattr(sp, self._sparse_type)
        return sp.vstack(
            map_tiles(lambda margins: kind(margins > 0, dtype=int), scoring, MARGINS, models.n_jobs)
        )

    @property
    def estimators_(self) -> Sequence[LogisticRegression]:
        return list(self._fitted().values())

    @property
    def n_classes_(self) -> int:
        return len(self.classes_)

    @property
    def n_features_in_(self) -> int:
        return self._fitted().n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        return self._fitted().feature_names_in_

    @property
    def _is_binary(self) -> bool:
        return len(self.models_) < len(self.classes_)

    def _fitted(self) -> ManyModels:
        if not hasattr(self, "models_"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call `fit` first.")
        return self.models_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = self.estimator.__sklearn_tags__().input_tags
        tags.classifier_tags.multi_label = True
        return tags


def one_hot(X: Any, y: Any, sample_weight: Any) -> tuple[np.ndarray, Any]:
    """Return the classes, and a sparse 0/1 column for each. Two classes have only that of the second."""
    batch = check_batch(X, y, sample_weight)
    classes, codes, _ = batch.outcomes
    check_outcomes(classes, class_sizes(batch.outcomes), batch.evidence)
    check_size((len(codes), 1), 2)
    if len(classes) < 2:
        refuse_one_class(classes.tolist()[0])
    indicators = sp.csr_array(
        (np.ones(len(codes)), codes, np.arange(len(codes) + 1)), (len(codes), len(classes))
    )
    return classes, indicators[:, 1:] if len(classes) == 2 else indicators
