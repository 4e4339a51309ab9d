"""Compares two answers by value, since the engines differ in result types."""

import math

import pyarrow as pa

from tests.harness import rows_of


def difference(actual, expected, ordered):
    """Describes the first difference, or returns None."""
    if actual.shape != expected.shape:
        return f"(rows, columns) is {actual.shape}, expected {expected.shape}"
    pairs = zip(_rows(actual, ordered), _rows(expected, ordered), strict=True)
    for number, (got, wanted) in enumerate(pairs, start=1):
        if got != wanted and not all(map(_equal, got, wanted)):
            return f"row {number} is {got}, expected {wanted}"
    return None


def _rows(table, ordered):
    columns = [_without_zone(column) for column in table.columns]
    rows = rows_of(pa.table(columns, names=table.column_names))
    return rows if ordered else sorted(rows, key=lambda row: tuple(map(_rank, row)))


def _without_zone(column):
    """Instants in UTC, as plain timestamps. These are much quicker to convert."""
    return column.cast(pa.timestamp("us")) if pa.types.is_timestamp(column.type) else column


def _rank(value):
    if value is None:
        return (2,)
    return (1,) if value != value else (0, value)


def _equal(actual, expected):
    if isinstance(actual, float) and isinstance(expected, float):
        both_nan = math.isnan(actual) and math.isnan(expected)
        return both_nan or math.isclose(actual, expected, rel_tol=1e-9)
    return actual == expected
