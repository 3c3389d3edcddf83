"""Everything that lets the pickles and model files of earlier releases open in this one.

A pickle names each object's class by its module, and holds the object's attributes by name. The tables below
say where each class has gone, and which of its attributes were renamed. The fixtures in `tests/models` check
them. A model file of format 1 reads as one of format 2 without a stream, but its encoder lacks some keys.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from fastlogreg.kernels.arguments import COEF


class Moved(NamedTuple):
    """Where a class is now."""

    module: str
    name: str
    # The new name of each attribute that was renamed, or None for one that is no longer kept.
    attributes: dict[str, str | None] = {}
    # The value of each attribute that the old class did not have.
    added: dict[str, Any] = {}


# Version 0.2.0 learned a decimal level as its nearest float, so its models must go on looking it up that way.
LAYOUT_DEFAULTS = {"rounds_decimals": True}
# The values of the keys that an encoder's state in a model file may lack.
ENCODER_DEFAULTS = {"labels": (), **LAYOUT_DEFAULTS}
# The name that each attribute of the narrow learner of version 0.2.0 has in a dense block.
BLOCK_FIELDS = {
    "coef": "coef",
    "slope": "gradient",
    "hessian": "hessian",
    "has_intercept": "has_intercept",
    "anchor": "initial_coef",
    "inherited": "inherited_weight",
    "centre": "centre",
    "tame_reach": "assumed_column_bounds",
    "seen": "weight_seen",
    "measured_at": "weight_at_last_hessian",
}

# By the module and the name that version 0.2.0 wrote. Modules are given relative to the package.
MOVED: dict[str, dict[str, Moved]] = {
    "data": {},
    "data.batches": {"Batch": Moved("online.stream_batch", "Batch")},
    "inputs.encoder": {"Encoder": Moved("frames.encoder", "Encoder")},
    "inputs.features": {name: Moved("frames.features", name) for name in ("Categorical", "Numeric")},
    "inputs.layout": {"Layout": Moved("frames.layout", "Layout", added=LAYOUT_DEFAULTS)},
    "inputs.problem": {"Reading": Moved("problem", "Reading")},
    "estimators.stream": {
        "Columns": Moved("storage.migrations", "Record"),
        "Stream": Moved("storage.migrations", "StreamFrom020"),
    },
    "kernels.online": {"Summary": Moved("storage.migrations", "DiagonalFrom020")},
    "solvers.epochs": {"Schedule": Moved("solvers.methods.svrg", "Schedule")},
    "solvers.online": {
        name: Moved("storage.migrations", "Record") for name in ("BlockLearner", "RowLearner")
    },
    "solvers.penalty": {"Penalty": Moved("objective.penalty", "Penalty")},
    "solvers.stopping": {"Stop": Moved("solvers.tolerance", "Stop", {"proven": "certified"})},
}


class Record:
    """Takes the attributes of a class that no longer exists."""


class DiagonalFrom020(NamedTuple):
    """Takes the fields of the wide learner's state in version 0.2.0."""

    quadratics: np.ndarray
    penalty: np.ndarray
    dense_columns: np.ndarray  # ending with the intercept, if there is one
    centres: np.ndarray
    mean_squares: np.ndarray
    dense_position: np.ndarray
    inherited_curvature: np.ndarray
    max_curvature: float
    mean_weight: float
    median_sparse_square: float


class StreamFrom020:
    """Turns itself into today's stream. Version 0.2.0 had either a dense block or a diagonal."""

    def __setstate__(self, old: dict[str, Any]) -> None:
        moments = vars(old["columns"])
        learner = learner_state(vars(old["learner"]), moments["n_features"])
        waiting = [batch._asdict() for batch in old["waiting"]]
        stream = import_module("fastlogreg.estimators.streaming").stream_from(
            {"learner": learner, "moments": moments},
            old["settings"],
            old["encoder"],
            np.inf,
            old["schedule"].batch_size,
            waiting,
        )
        stream.shown = old["shown"]
        self.__dict__ = vars(stream)
        self.__class__ = type(stream)


def learner_state(old: dict[str, Any], n_features: int) -> dict[str, Any]:
    """Return what `Learner.to_state` would, for the attributes of a learner of version 0.2.0."""
    state = {
        "n_features": n_features,
        "has_intercept": old["has_intercept"],
        "learning_rate": old.get("rate"),
        "time": old["seen"],
        "inherited_weight": old["inherited"],
        "inherited_curvature": np.empty(0),
        "fit_moments": None,
        "partition": None,
        "block": None,
    }
    if diagonal := old.get("summary"):
        quadratics = diagonal.quadratics
        is_feature = diagonal.dense_columns < n_features
        state["inherited_curvature"] = diagonal.inherited_curvature
        state["partition"] = {
            "block": np.empty(0, np.intp),
            "centred": diagonal.dense_columns[is_feature],
            "centres": diagonal.centres[is_feature],
            "mean_squares": diagonal.mean_squares[is_feature],
            "median_sparse_square": diagonal.median_sparse_square,
            "mean_weight": diagonal.mean_weight,
        }
    elif old.get("centre") is not None:
        quadratics = np.zeros((0, len(old["coef"]), 3))
        state["inherited_curvature"] = np.zeros(len(old["coef"]))
        state["partition"] = {"block": np.arange(n_features)}
        state["block"] = {new: old[name] for name, new in BLOCK_FIELDS.items()} | {"has_loose_bounds": True}
    else:  # all its rows are still waiting
        coef = old["start"] if "start" in old else old["coef"]
        quadratics = np.zeros((*coef.T.shape, 3))
        quadratics[:, :, COEF] = coef.T
    used = np.flatnonzero(quadratics.any(axis=(1, 2)))
    return state | {"columns": used, "quadratics": quadratics[used], "times": old["seen"]}


def class_to_unpickle(classes: dict[str, Moved], old_name: str) -> type:
    """Return the class that pickle should build for an old name."""
    if old_name not in classes:
        raise AttributeError(old_name)
    moved = classes[old_name]
    current = getattr(import_module(f"fastlogreg.{moved.module}"), moved.name)
    if not (moved.attributes or moved.added):
        return current

    class Converter:
        """Turns itself into the current class once pickle hands it the old attributes."""

        def __setstate__(self, state: dict[str, Any]) -> None:
            vars(self).update(moved.added)
            for name, value in state.items():
                if new_name := moved.attributes.get(name, name):
                    vars(self)[new_name] = value
            object.__setattr__(self, "__class__", current)

    return Converter


def register_old_modules() -> None:
    """Make the old module names importable, since pickle has no other hook for finding a class."""
    for name, classes in MOVED.items():
        module = ModuleType(f"fastlogreg.{name}")
        vars(module).update(__getattr__=partial(class_to_unpickle, classes), __path__=[])
        sys.modules[module.__name__] = module
