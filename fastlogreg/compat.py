"""scikit-learn's base classes and exceptions where it is installed, and small stand-ins where it is not."""

import inspect
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self

HAS_SKLEARN = find_spec("sklearn") is not None

if HAS_SKLEARN or TYPE_CHECKING:
    from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
    from sklearn.exceptions import ConvergenceWarning, DataConversionWarning, NotFittedError
else:

    class BaseEstimator:
        def get_params(self, deep: bool = True) -> dict[str, Any]:
            params = {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}
            for name, part in list(params.items()):
                if deep and isinstance(part, BaseEstimator):
                    params |= {f"{name}__{key}": value for key, value in part.get_params().items()}
            return params

        def set_params(self, **params: Any) -> Self:
            if unknown := params.keys() - self.get_params().keys():
                raise ValueError(f"{type(self).__name__} has no parameter {sorted(unknown)}.")
            for name in sorted(params):  # a part comes before its own parameters
                part, _, key = name.rpartition("__")
                setattr(getattr(self, part) if part else self, key, params[name])
            return self

        def __repr__(self) -> str:
            changed = [
                f"{name}={getattr(self, name)!r}"
                for name, parameter in inspect.signature(type(self)).parameters.items()
                if repr(getattr(self, name)) != repr(parameter.default)
            ]
            return f"{type(self).__name__}({', '.join(changed)})"

    class ClassifierMixin:
        pass

    class TransformerMixin:
        pass

    class ConvergenceWarning(UserWarning):
        """A fit ended before it reached the optimum."""

    class DataConversionWarning(UserWarning):
        """An input was reshaped to the expected form."""

    class NotFittedError(ValueError, AttributeError):
        """A model was used before it was fitted."""


__all__ = [
    "HAS_SKLEARN",
    "BaseEstimator",
    "ClassifierMixin",
    "ConvergenceWarning",
    "DataConversionWarning",
    "NotFittedError",
    "TransformerMixin",
]
