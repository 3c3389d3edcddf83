"""Learning a layout from the statistics of a table, and extending it by a later batch of a stream."""

from dataclasses import replace
from typing import Any, NamedTuple

from fastlogreg.frames.columns import Columns, Name, as_levels
from fastlogreg.frames.features import Categorical, Numeric, learn_categorical, with_new_levels
from fastlogreg.frames.layout import Layout, missing_value_error
from fastlogreg.frames.level_checks import warn_of_suspect_levels
from fastlogreg.frames.readers.base_table import Table
from fastlogreg.frames.statistics import ColumnStatistics, LevelCounts, count_levels


class LayoutOptions(NamedTuple):
    """Holds an encoder's parameters, as they apply to one table."""

    min_rows: float  # of a level with a column of its own
    listed: set[Name]  # the columns that the user has named as categorical
    references: dict[Name, Any]
    drop_reference: bool
    fills_missing: bool


def learn_layout(
    statistics: ColumnStatistics, options: LayoutOptions, refuses_missing: bool, is_first_batch: bool
) -> Layout:
    """Return the layout. Without `refuses_missing`, missing numbers that it cannot fill are let through."""
    level_options = options.min_rows, options.references, options.drop_reference
    features: list[Numeric | Categorical] = []
    for name, column in statistics.columns.items():
        if isinstance(column, LevelCounts):
            features.append(learn_categorical(name, column, *level_options))
            if name not in options.listed:
                warn_of_suspect_levels(name, column, is_first_batch)
        elif options.fills_missing:
            mean = column.weighted_sum / column.weight if column.weight else 0.0
            features.append(Numeric(name, fill=mean, flagged=column.n_missing > 0))
        elif column.n_missing and refuses_missing:
            raise missing_value_error(name, column.n_missing)
        else:
            features.append(Numeric(name))
    return Layout(features)


def extended_features(
    layout: Layout,
    table: Table,
    positions: list[int],
    columns: Columns,
    weights: Any,
    min_rows: float,
    earlier_weight: float,
) -> list[Numeric | Categorical]:
    """Return the layout's features with the new levels and gaps of `columns`, which are the table's."""
    with_gaps = {columns.numeric[j] for j in columns.with_missing}
    features = list(layout.features)
    for j, feature in enumerate(features):
        if isinstance(feature, Categorical):
            order = as_levels(table.declared_order(positions[j]))
            counts = count_levels(columns.factors[feature.name], weights, is_text=False, order=order)
            features[j] = with_new_levels(feature, counts, min_rows, earlier_weight)
        elif feature.name in with_gaps and feature.fill is not None and not feature.flagged:
            features[j] = replace(feature, flagged=True)
    return features
