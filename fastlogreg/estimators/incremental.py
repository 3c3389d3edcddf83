"""`partial_fit`, and coefficients that are worked out when they are read."""

from copy import copy
from operator import is_, itemgetter
from typing import Any, Self

import numpy as np

from fastlogreg.deferred import is_sparse_matrix
from fastlogreg.design.sparse import has_bad_value, used_columns_of
from fastlogreg.estimators.classifier import LinearClassifier
from fastlogreg.estimators.firth_support import refuse_firth_in_parts
from fastlogreg.estimators.linear_model import as_coefficients
from fastlogreg.estimators.settings import Settings, is_number, require, schedule_of
from fastlogreg.estimators.streaming import ScalingMoments, Setup, Stream, stream_from, unpickled
from fastlogreg.frames.encoder import Encoder
from fastlogreg.inputs.arrays import check_matrix, check_offsets
from fastlogreg.inputs.batch import check_batch
from fastlogreg.inputs.containers import is_frame, refuse_dask
from fastlogreg.inputs.counts import refuse_rates
from fastlogreg.inputs.streams import read_classes, with_class_weights
from fastlogreg.objective.interface import CurvatureSums, Loss
from fastlogreg.online.fit_moments import FitMoments
from fastlogreg.online.learner import Learner
from fastlogreg.online.stream_batch import Batch
from fastlogreg.problem import Reading, check_size

# `partial_fit` depends on these, `alpha` and `half_life`. They are checked again only if one is replaced.
parameters_in = itemgetter(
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
)
COEFFICIENTS = ("coef_", "intercept_")
# Looking up the coefficient of one entry of X costs as much as filling this many entries of `coef_`.
LOOK_UP_COST = 20


class FromStream:
    """Stands in for an attribute while the model's own is out of date, and restores it when it is read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, model: Any, owner: type) -> np.ndarray:
        known = vars(model) if model is not None else {}
        if "_stream" not in known:
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self.name!r}")
        with known["_stream"].lock:
            for name, value in zip(COEFFICIENTS, known["_stream"].read(), strict=True):
                if name not in known:
                    known[name] = value.copy()
        return known[self.name]


class OnlineClassifier(LinearClassifier):
    """Other threads may read the model while one learns.

    A batch changes the stream, and replaces the model's whole `__dict__`, under the stream's lock. A reader
    takes one `__dict__`. It finds there either a whole model's coefficients, or a stream to lock and read.
    """

    coef_: Any = FromStream()
    intercept_: Any = FromStream()
    alpha: float | None = None  # a default on the class, since pickles of 0.2.0 lack it
    half_life: float | None = None  # a default on the class, since pickles of 0.2.0 lack it
    n_features_in_: int
    _stream: Stream
    _checked: tuple[Any, ...]  # the parameters as they were when last checked
    # A fit leaves these for a stream. The first becomes the fields of `FitMoments` when it is needed.
    _curvature: CurvatureSums | dict[str, Any]
    _scaling: dict[str, Any]  # the fields of `ScalingMoments`, under `standardize`

    def partial_fit(
        self,
        X: Any,
        y: Any,
        classes: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        trials: Any = None,
    ) -> Self:
        """Learn from one more batch of a stream, whatever `solver` says.

        It goes on from the current `coef_`, also after `fit` or `load`. `C` means what it would in a `fit` of
        all the rows seen so far. The result is near that fit's, but promises neither the optimum nor exact
        zeros. A refused or interrupted batch changes nothing. Other threads may predict meanwhile.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            One row will do. A data frame's new levels get coefficients.
        y : array of shape (n_samples,)
        classes : array, default=None
            Every label that the stream may hold. Required in the first call, unless there are `trials`.
        sample_weight, offset, trials
            As in `fit`. Once a batch has had an offset, every later one needs one.
        """
        if type(X) is not np.ndarray:
            refuse_dask(X, "partial_fit", "Use `fit`, or pass one computed block at a time.")
        known = self.__dict__.copy()
        has_begun = "_stream" in known or "coef_" in known
        parameters = (self.alpha, self.half_life, *parameters_in(known))
        parameters_are_checked = (
            "_stream" in known and "_checked" in known and all(map(is_, parameters, known["_checked"]))
        )
        setup = known["_stream"].setup if parameters_are_checked else self._setup(known.get("_stream"))
        reading = setup.settings.reading
        if offset is None and known.get("needs_offset_"):
            raise ValueError(
                "This model was fitted with an offset, so partial_fit needs one too: pass offset=."
            )
        classes = read_classes(classes, known.get("classes_") if has_begun else None, trials is not None)
        checked = check_batch(X, y, sample_weight, offset, trials, classes=classes)
        refuse_rates(checked.evidence)
        labels, weights = with_class_weights(checked.outcomes, reading.class_weight)
        encoder, X = self._encode(X, checked.outcomes.weights, reading, has_begun)
        check_size(X.shape, len(classes))
        n_outputs = 1 if len(classes) == 2 else len(classes)
        offsets = check_offsets(checked.offsets, X.shape[0], n_outputs)

        if has_begun:
            stream = self._current_stream(n_outputs, setup, encoder, parameters_are_checked)
        else:
            stream = self._new_stream(X.shape[1], n_outputs, setup, encoder)
        if stream is not known.get("_stream"):
            setup = setup.with_moments(stream.setup.moments, encoder)
            known |= stream_attributes(stream, classes, encoder)
        self._check_width(X.shape[1], stream.learner.n_features)
        batch = Batch(X, labels, weights, len(classes), reading.n_jobs, offsets)
        adopt = stream.prepare(batch, setup)

        for name in (*COEFFICIENTS, "_curvature", "_scaling"):
            known.pop(name, None)
        known["weight_seen_"] = known.get("weight_seen_", 0.0) + batch.weight
        known["needs_offset_"] = offsets is not None
        known["_checked"] = parameters
        with stream.lock:
            try:
                adopt()
                self.__dict__ = known
            except KeyboardInterrupt:  # it is too late to go back, so the batch is adopted whole
                adopt()
                self.__dict__ = known
                raise
        return self

    def set_params(self, **params: Any) -> Self:
        """Set parameters, as in scikit-learn."""
        self.__dict__.pop("_checked", None)  # one may be the same array as before, with other values
        return super().set_params(**params)

    def _encode(
        self, X: Any, weights: np.ndarray | None, reading: Reading, has_begun: bool
    ) -> tuple[Encoder | None, Any]:
        """Return the encoder, which is a new one if X has new levels, and X as a matrix."""
        encoder = self.__dict__.get("encoder_")
        if not has_begun and reading.encodes(X):
            encoder = reading.new_encoder().begin_stream(X, weights, reading.drop_reference)
        if encoder and (is_frame(X) or not encoder.passes_through):
            encoder, X = encoder.extend_transform(X, weights, self.__dict__.get("weight_seen_", 0.0))
        else:
            self._warn_if_names_are_lost(X, encoder)
        return encoder, check_matrix(X)

    def _current_stream(
        self, n_outputs: int, setup: Setup, encoder: Encoder | None, parameters_are_checked: bool
    ) -> Stream:
        """Return the stream that goes on from this model, with a column for each of the encoder's."""
        stream = self.__dict__.get("_stream")
        if stream is None or self._was_edited(stream) or not (parameters_are_checked or self._suits(stream)):
            stream = self._inheriting_stream(n_outputs, setup)
        earlier = self.__dict__.get("encoder_")
        if encoder and earlier and encoder is not earlier:
            self._check_width(len(earlier.source_), stream.learner.n_features)
            return stream.widened(encoder, encoder.positions_of(earlier))
        return stream

    def _setup(self, stream: Stream | None) -> Setup:
        """Check the parameters that a stream depends on."""
        half_life = np.inf if self.half_life is None else self.half_life
        require(is_number(half_life) and half_life > 0, "half_life", half_life, "None or a positive number")
        moments = stream.setup.moments if stream else ScalingMoments(0)
        encoder = getattr(self, "encoder_", None)
        settings = self._settings()
        refuse_firth_in_parts(settings, "partial_fit")
        return Setup(settings, encoder, moments, float(half_life), schedule_of(self).batch_size)

    def _suits(self, stream: Stream) -> bool:
        """Return whether the stream's state still has the meaning that the parameters ask for."""
        learner = stream.learner
        has_intercept = self._settings().reading.fit_intercept
        return (has_intercept, schedule_of(self).learning_rate) == (
            learner.has_intercept,
            learner.learning_rate,
        )

    def _new_stream(self, n_features: int, n_outputs: int, setup: Setup, encoder: Encoder | None) -> Stream:
        has_intercept = setup.settings.reading.fit_intercept
        learner = Learner(n_features, n_outputs, has_intercept, schedule_of(self).learning_rate)
        return Stream(learner, setup.with_moments(ScalingMoments(n_features), encoder))

    def _inheriting_stream(self, n_outputs: int, setup: Setup) -> Stream:
        """Return a stream that starts from the current coefficients."""
        coef = np.column_stack(self._coefficients())
        if len(coef) != n_outputs or not np.isfinite(coef).all():
            raise ValueError(f"coef_ and intercept_ must be finite, and have {n_outputs} row(s).")
        n_features = coef.shape[1] - 1
        stream = self._new_stream(n_features, n_outputs, setup, setup.encoder)
        weight = getattr(self, "weight_seen_", 0.0)
        scaling = ScalingMoments(**self._scaling) if hasattr(self, "_scaling") else setup.moments
        if scaling.n_features == n_features:
            stream.setup = setup.with_moments(scaling, setup.encoder)
        if "_stream" in self.__dict__:  # which may have forgotten most of that weight
            weight = min(weight, self._stream.setup.half_life / np.log(2))
        if coef[:, -1].any() and not setup.settings.reading.fit_intercept:
            weight = 0.0  # without their intercept, the coefficients do not fit the earlier rows
        stream.learner.inherit(coef, weight, self._fit_moments(n_features))
        return stream

    def _fit_moments(self, n_features: int) -> FitMoments | None:
        """Return the moments of the fitted rows, unless `coef_` has since been given another width."""
        if (stream := self.__dict__.get("_stream")) and stream.learner.n_features == n_features:
            if not stream.setup.options.is_smooth:
                return None
            # The user may have set a coefficient to zero, so only one that was zero already shows no rows.
            return FitMoments.unknown(
                np.flatnonzero(stream.read()[0].any(axis=0) | self._coefficients()[0].any(axis=0))
            )
        curvature = self.__dict__.get("_curvature")
        encoder = getattr(self, "encoder_", None)
        if not curvature or n_features != (len(encoder.source_) if encoder else self.n_features_in_):
            return None
        if not isinstance(curvature, dict):  # a small fit would notice the cost of doing this at once
            curvature = self._curvature = FitMoments.of(curvature, n_features)._asdict()
        return FitMoments(**curvature)

    def _was_edited(self, stream: Stream) -> bool:
        if vars(self).keys().isdisjoint(COEFFICIENTS):
            return False
        return not all(map(np.array_equal, self._coefficients(), stream.read()))

    def _snapshot(self, X: Any) -> tuple[Any, Any, np.ndarray, Encoder | None]:
        known = self.__dict__
        if "coef_" in known and "intercept_" in known:
            coef, intercept = as_coefficients(known["coef_"], known["intercept_"])
            return X, coef, intercept, known.get("encoder_")
        if "_stream" not in known:
            return super()._snapshot(X)
        stream = known["_stream"]
        encoder = known["encoder_"]
        if "coef_" in known or "intercept_" in known:  # the user has set one, or a thread is setting both
            with stream.lock:
                coef, intercept = stream.read()
                return (
                    X,
                    *as_coefficients(known.get("coef_", coef), known.get("intercept_", intercept)),
                    encoder,
                )
        width = stream.learner.n_features
        if not encoder and is_sparse_matrix(X) and X.format == "csr" and 0 < LOOK_UP_COST * X.nnz < width:
            X = check_matrix(X)
            self._check_width(X.shape[1], width)
            if not has_bad_value(X):  # whose error must give the caller's column
                features, X = used_columns_of(X)
                return X, *as_coefficients(*stream.read_features(features)), None
        return X, *stream.read(), encoder

    def __copy__(self) -> Self:
        """Return a whole model with a stream of its own, even while another thread learns."""
        duplicate = type(self).__new__(type(self))
        while stream := (known := self.__dict__).get("_stream"):
            with stream.lock:
                if known is self.__dict__:
                    duplicate.__dict__ = known | {"_stream": stream.copy()}
                    return duplicate
        duplicate.__dict__ = known.copy()
        return duplicate

    def _at_rest(self) -> Self:
        return copy(self) if "_stream" in self.__dict__ else self

    def _stream_state(self) -> dict[str, Any]:
        stream = self.__dict__.get("_stream")
        if stream is None or self._was_edited(stream):
            return self._fit_state()
        return {"_stream": stream.to_state()}

    def _fit_state(self) -> dict[str, Any]:
        """Return the fit's curvature in the form in which it is stored."""
        if vars(self).keys().isdisjoint(["_curvature", "_stream"]) or "coef_" not in vars(self):
            return {}
        moments = self._fit_moments(np.shape(self.coef_)[-1])
        scaling = {"_scaling": self._scaling} if hasattr(self, "_scaling") else {}
        return {"_curvature": moments and moments._asdict()} | scaling

    def _resume(self, stored: dict[str, Any]) -> None:
        if curvature := stored.get("_curvature"):
            self._curvature = FitMoments(**curvature)._asdict()
        if scaling := stored.get("_scaling"):
            self._scaling = ScalingMoments(**scaling)._asdict()
        if not (state := stored.get("_stream")):
            return
        setup = self._setup(None)
        self._stream = stream_from(
            state, setup.settings, setup.encoder, setup.half_life, setup.batch_size, []
        )
        coef, intercept = self._coefficients()
        self._stream.shown = coef.copy(), intercept.copy()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out coefficients that the stream has too, since it stores only the columns in use."""
        model = self._at_rest()
        state = dict(super(OnlineClassifier, model).__getstate__())
        if "_stream" not in state:
            return state | model._fit_state()
        if not is_sparse_matrix(state.get("coef_")) and not model._was_edited(state["_stream"]):
            for name in COEFFICIENTS:
                state.pop(name, None)
        state.pop("_checked", None)
        return state | {"_stream": state["_stream"].pickled()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(stream := state.get("_stream"), dict):
            self._stream = unpickled(stream, state.get("encoder_"))


def stream_start(loss: Loss, settings: Settings) -> dict[str, Any]:
    """Return the attributes that a fit of this loss leaves for a stream to go on from."""
    if not loss.curvature_sums:
        loss.note_columns_alone()
    if not settings.standardize:
        return {"_curvature": loss.curvature_sums}
    scaling = ScalingMoments(loss.n_features, float(loss.class_totals.sum()), *loss.moments())
    return {"_curvature": loss.curvature_sums, "_scaling": scaling._asdict()}


def stream_attributes(stream: Stream, classes: np.ndarray, encoder: Encoder | None) -> dict[str, Any]:
    """Return the attributes of a model that has begun this stream."""
    attributes = {
        "_stream": stream,
        "classes_": classes,
        "encoder_": encoder,
        "n_features_in_": encoder.n_features_in_ if encoder else stream.learner.n_features,
        "n_iter_": np.ones(1, np.int32),
        "converged_": False,
        "solver_": "online",
        "n_passes_": 1.0,
        "history_": {name: np.empty(0) for name in ("objective", "passes", "seconds")},
    }
    if encoder and hasattr(encoder, "feature_names_in_"):
        attributes["feature_names_in_"] = encoder.feature_names_in_
    return attributes
