"""The names and keys of all the encoder's outputs and terms, with those of interactions."""

from collections.abc import Iterable, Sequence
from itertools import islice, product
from typing import Any

import numpy as np

from fastlogreg.frames.curves import Binned
from fastlogreg.frames.features import Categorical
from fastlogreg.frames.interactions import Feature, Interaction, member_width
from fastlogreg.frames.output_names import output_names
from fastlogreg.messages import unused_name


def column_names(input_names: Sequence[Any]) -> list[str]:
    """Return the names as they are printed. Those that are not text are x0, x1 and so on."""
    return [name if isinstance(name, str) else f"x{j}" for j, name in enumerate(input_names)]


def joined(parts: Iterable[Sequence[str]], taken: Iterable[str]) -> list[str]:
    """Return names such as "a:b", which differ from those `taken` and from each other."""
    in_use = set(taken)
    names = []
    for own in parts:
        names.append(unused_name(":".join(own), in_use))
        in_use.add(names[-1])
    return names


def names_of_terms(features: Sequence[Feature], interactions: Sequence[Interaction]) -> list[str]:
    names = column_names([feature.name for feature in features])
    name_of = {feature.name: name for feature, name in zip(features, names, strict=True)}
    return names + joined(([name_of[member.name] for member in own.members] for own in interactions), names)


def crossed(interactions: Sequence[Interaction], by_column: dict[Any, list[Any]]) -> list[tuple[Any, ...]]:
    """Return the members' items for each output of the interactions, given the items of each column."""
    return [
        items
        for interaction in interactions
        for items in product(
            *(by_column[member.name][: member_width(member)] for member in interaction.members)
        )
    ]


def names_of_outputs(
    features: Sequence[Feature], interactions: Sequence[Interaction], input_names: Sequence[Any]
) -> list[str]:
    """Return the names of the output columns, followed by those of the reference levels."""
    prefixes = dict(zip((feature.name for feature in features), column_names(input_names), strict=True))
    keys = [key for feature in features for key in feature.output_keys()]
    references = [f.reference_key() for f in features if isinstance(f, Categorical) and f.reference]
    names = output_names(keys + references, prefixes)
    if not interactions:
        return names
    in_order = iter(names)
    by_column = {feature.name: list(islice(in_order, feature.width)) for feature in features}
    return (
        names[: len(keys)]
        + joined(crossed(interactions, by_column), [*names, *prefixes.values()])
        + names[len(keys) :]
    )


def keys_of_outputs(features: Sequence[Feature], interactions: Sequence[Interaction]) -> list[Any]:
    """Return what each output stands for. A bin goes by its number, since its edges depend on the rows."""
    by_column: dict[Any, list[Any]] = {feature.name: feature.output_keys() for feature in features}
    for feature in features:
        if isinstance(feature, Binned):
            number_of: dict[Any, int] = {label: k for k, label in enumerate(feature.labels)}
            by_column[feature.name] = [
                (name, number_of.get(level)) for name, level in by_column[feature.name]
            ]
    return [key for keys in by_column.values() for key in keys] + crossed(interactions, by_column)


def term_positions(encoder: Any, n_features: int) -> dict[str, np.ndarray]:
    """Return the positions of each term's coefficients. Without an encoder, each column is a term."""
    if not encoder:
        return {f"x{j}": np.array([j]) for j in range(n_features)}
    names = encoder.term_names()
    edges = np.searchsorted(encoder.source_, np.arange(1, len(names)))
    return dict(zip(names, np.split(np.arange(n_features), edges), strict=True))
