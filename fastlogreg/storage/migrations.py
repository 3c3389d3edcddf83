"""Everything that lets the pickles and model files of earlier releases open in this one.

A pickle names each object's class by its module, and holds the object's attributes by name. The tables below
say where each class has gone, and which of its attributes were renamed. The fixtures in `tests/models` check
them. Model files are all of format 1, but an encoder's state in an earlier one lacks some keys.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple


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


# By the module and the name that version 0.2.0 wrote. Modules are given relative to the package.
MOVED: dict[str, dict[str, Moved]] = {
    "data": {},
    "data.batches": {"Batch": Moved("online.stream_batch", "Batch")},
    "inputs.encoder": {"Encoder": Moved("frames.encoder", "Encoder")},
    "inputs.features": {name: Moved("frames.features", name) for name in ("Categorical", "Numeric")},
    "inputs.layout": {"Layout": Moved("frames.layout", "Layout", added=LAYOUT_DEFAULTS)},
    "inputs.problem": {"Reading": Moved("problem", "Reading")},
    "kernels.online": {"Summary": Moved("kernels.implicit_sgd", "SGDState")},
    "solvers.epochs": {"Schedule": Moved("solvers.methods.svrg", "Schedule")},
    "solvers.online": {
        "BlockLearner": Moved(
            "online.block_learner",
            "BlockLearner",
            {
                "anchor": "initial_coef",
                "inherited": "inherited_weight",
                "slope": "gradient",
                "tame_reach": "assumed_column_bounds",
                "seen": "weight_seen",
                "measured_at": "weight_at_last_hessian",
            },
        ),
        "RowLearner": Moved(
            "online.row_learner",
            "RowLearner",
            {
                "start": "initial_coef",
                "inherited": "inherited_weight",
                "rate": "learning_rate",
                "summary": "state",
                "seen": "weight_seen",
            },
        ),
    },
    "solvers.penalty": {"Penalty": Moved("objective.penalty", "Penalty")},
    "solvers.stopping": {"Stop": Moved("solvers.tolerance", "Stop", {"proven": "certified"})},
}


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
