"""`partial_fit`, and coefficients that are worked out when they are read."""

from operator import is_
from typing import Any, Self

import numpy as np

from fastlogreg.estimators.classifier import LinearClassifier
from fastlogreg.estimators.settings import schedule_of
from fastlogreg.estimators.stream import Stream
from fastlogreg.frames.encoder import Encoder
from fastlogreg.inputs.arrays import check_matrix
from fastlogreg.inputs.batch import check_batch
from fastlogreg.inputs.containers import is_frame, refuse_dask
from fastlogreg.inputs.streams import read_classes, with_class_weights
from fastlogreg.online.stream_batch import Batch
from fastlogreg.problem import check_size

# The parameters that `partial_fit` depends on. They are checked again only when one has been replaced.
PARAMETERS = [
    "penalty",
    "C",
    "l1_ratio",
    "fit_intercept",
    "class_weight",
    "n_jobs",
    "penalty_factor",
    "bounds",
    "standardize",
    "batch_size",
    "learning_rate",
]
COEFFICIENTS = ("coef_", "intercept_")


class FromStream:
    """Stands in for an attribute while the model's own is out of date, and restores it when it is read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, model: Any, owner: type) -> np.ndarray:
        if (stream := getattr(model, "_stream", None)) is None:
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self.name!r}")
        return vars(model).setdefault(self.name, stream.read()[COEFFICIENTS.index(self.name)].copy("K"))


class OnlineClassifier(LinearClassifier):
    coef_: Any = FromStream()
    intercept_: Any = FromStream()
    _stream: Stream
    _checked: list[Any]

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn from one more batch of a stream, whatever `solver` says. A refused batch changes nothing.

        It goes on from the current `coef_`, also after `fit` or `load`. `C` means what it would in a `fit` of
        all the rows seen so far. The result is near that fit's, but promises neither the optimum nor exact
        zeros.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            One row will do. A data frame's levels are learned from the first batch.
        y : array of shape (n_samples,)
        classes : array, default=None
            Every label that the stream may hold. Required in the first call.
        sample_weight : array of shape (n_samples,), default=None
        """
        if type(X) is not np.ndarray:
            refuse_dask(X, "partial_fit", "Use `fit`, or pass one computed block at a time.")
        known = self.__dict__
        stream, parameters = known.get("_stream"), [known[name] for name in PARAMETERS]
        if stream and all(map(is_, parameters, self._checked)):
            settings, schedule = stream.settings, stream.schedule
        else:
            settings, schedule = self._settings(), schedule_of(self)
        if known.get("needs_offset_"):
            raise ValueError("This model was fitted with an offset, which partial_fit does not take.")
        started = stream is not None or "coef_" in known
        classes = read_classes(classes, known.get("classes_") if started else None)
        outcomes = check_batch(X, y, sample_weight, classes=classes).outcomes
        weights = with_class_weights(outcomes, settings.reading.class_weight)

        encoder: Encoder | None = known.get("encoder_")
        if not started and settings.reading.encodes(X):
            encoder = settings.reading.new_encoder()
            X = encoder.learn_transform(X, outcomes.weights, settings.reading.drop_reference)
        elif encoder and (is_frame(X) or not encoder.passes_through):
            X = encoder.encode(X)
        else:
            self._warn_if_names_are_lost(X, encoder)
        X = check_matrix(X)
        check_size(X.shape, len(classes))

        n_outputs, seen = 1 if len(classes) == 2 else len(classes), known.get("weight_seen_", 0.0)
        if (
            stream is None
            or self._was_edited(stream)
            or settings.reading.fit_intercept != stream.learner.has_intercept
            or schedule.batch_size != stream.schedule.batch_size
            or schedule.learning_rate != stream.schedule.learning_rate
        ):
            coef = np.column_stack(self._coefficients()) if started else np.zeros((n_outputs, X.shape[1] + 1))
            if len(coef) != n_outputs or not np.isfinite(coef).all():
                raise ValueError(f"coef_ and intercept_ must be finite, and have {n_outputs} row(s).")
            stream = Stream(coef, seen, settings, schedule, encoder)
        self._check_width(X.shape[1], stream.columns.n_features)
        batch = Batch(X, outcomes.labels, weights, len(classes), settings.reading.n_jobs)
        stream.add(batch, settings)

        if stream is not known.get("_stream"):
            self._begin(stream, classes, encoder)
        for name in COEFFICIENTS:
            known.pop(name, None)
        known.update(weight_seen_=seen + batch.weight, _checked=parameters)
        return self

    def _was_edited(self, stream: Stream) -> bool:
        if vars(self).keys().isdisjoint(COEFFICIENTS):
            return False
        return not all(map(np.array_equal, self._coefficients(), stream.read()))

    def _begin(self, stream: Stream, classes: np.ndarray, encoder: Encoder | None) -> None:
        self.__dict__.update(
            _stream=stream,
            classes_=classes,
            encoder_=encoder,
            n_features_in_=encoder.n_features_in_ if encoder else stream.columns.n_features,
            needs_offset_=False,
            n_iter_=np.ones(1, np.int32),
            converged_=False,
            solver_="online",
            n_passes_=1.0,
            history_={name: np.empty(0) for name in ("objective", "passes", "seconds")},
        )
        if encoder and hasattr(encoder, "feature_names_in_"):
            self.feature_names_in_ = encoder.feature_names_in_
