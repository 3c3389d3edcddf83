"""Learning a layout from the statistics of a table, and extending it by a later batch of a stream."""

from dataclasses import replace
from typing import Any, NamedTuple

from fastlogreg.frames.columns import Columns, Name, as_levels, with_training_types
from fastlogreg.frames.curves import Binned, Spline, distribution_for_bins, learn_bins, learn_knots
from fastlogreg.frames.distribution import Distribution
from fastlogreg.frames.features import Categorical, Numeric, learn_categorical, with_new_levels
from fastlogreg.frames.interactions import Feature
from fastlogreg.frames.layout import Layout, missing_value_error
from fastlogreg.frames.level_checks import warn_of_suspect_levels
from fastlogreg.frames.number_columns import column_of
from fastlogreg.frames.parameters import WantedTerms
from fastlogreg.frames.readers.base_table import Table
from fastlogreg.frames.statistics import ColumnStatistics, LevelCounts, NumericSums, count_levels
from fastlogreg.inputs.arrays import check_weights


class LayoutOptions(NamedTuple):
    """Holds an encoder's parameters, as they apply to one table."""

    min_rows: float  # of a level with a column of its own
    listed: set[Name]  # the columns that the user has named as categorical
    references: dict[Name, Any]
    drop_reference: bool
    fills_missing: bool
    terms: WantedTerms


def learn_layout(
    statistics: ColumnStatistics, options: LayoutOptions, refuses_missing: bool, is_first_batch: bool
) -> Layout:
    """Return the layout. Without `refuses_missing`, missing numbers that it cannot fill are let through."""
    level_options = options.min_rows, options.references, options.drop_reference
    features: list[Feature] = []
    splines, bins, interactions = options.terms
    for name, column in statistics.columns.items():
        if isinstance(column, LevelCounts):
            if name in splines or name in bins:
                raise ValueError(f"Column {name!r} holds categories, but splines and bins need numbers.")
            features.append(learn_categorical(name, column, *level_options))
            if name not in options.listed:
                warn_of_suspect_levels(name, column, is_first_batch)
        elif name in bins:
            features.append(learn_bins(name, column, bins[name], options.references, options.drop_reference))
        elif options.fills_missing:
            mean = column.weighted_sum / column.weight if column.weight else 0.0
            features.append(Numeric(name, fill=mean, flagged=column.n_missing > 0))
        elif column.n_missing and refuses_missing:
            raise missing_value_error(name, column.n_missing)
        else:
            features.append(Numeric(name))
        if name in splines and isinstance(number := features[-1], Numeric):
            assert not isinstance(column, LevelCounts) and column.distribution
            knots = learn_knots(name, column.distribution, splines[name])
            features[-1] = Spline(name, knots, number.fill, number.flagged)
    return Layout(features, interactions=interactions)


def with_distributions(
    statistics: ColumnStatistics, columns: Columns, weights: Any, terms: WantedTerms
) -> ColumnStatistics:
    """Return the statistics with the distribution of each column that is to have a spline or bins."""
    weights = check_weights(weights, len(columns.numbers))
    found = dict(statistics.columns)
    for name in terms.splines | terms.bins:
        if isinstance(sums := found[name], NumericSums):
            values = column_of(columns.numbers, columns.numeric.index(name))
            distribution = (
                distribution_for_bins(values, weights, terms.bins[name])
                if name in terms.bins
                else Distribution.of(values, weights)
            )
            found[name] = replace(sums, distribution=distribution)
    return replace(statistics, columns=found)


def extended_features(
    layout: Layout,
    table: Table,
    positions: list[int],
    columns: Columns,
    weights: Any,
    min_rows: float,
    earlier_weight: float,
) -> list[Feature]:
    """Return the layout's features with the new levels and gaps of `columns`, which are the table's."""
    with_gaps = {columns.numeric[j] for j in columns.with_missing}
    features = list(layout.features)
    for j, feature in enumerate(features):
        if isinstance(feature, Binned):
            numbers = with_training_types(columns, layout.number_names)
            bins = feature.as_factor(column_of(numbers.numbers, numbers.numeric.index(feature.name)))
            counts = count_levels(bins, weights, is_text=False, order=feature.labels)
            features[j] = with_new_levels(feature, counts, 1, earlier_weight)
        elif isinstance(feature, Categorical):
            order = as_levels(table.declared_order(positions[j]))
            counts = count_levels(columns.factors[feature.name], weights, is_text=False, order=order)
            features[j] = with_new_levels(feature, counts, min_rows, earlier_weight)
        elif feature.name in with_gaps and feature.fill is not None and not feature.flagged:
            features[j] = replace(feature, flagged=True)
    return features
