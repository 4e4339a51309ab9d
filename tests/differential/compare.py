"""Compares two answers by value, since the engines differ in result types."""

import math

import pyarrow as pa

from tests.harness import rows_of


def difference(actual, expected, ordered):
    """Describes the first difference, or returns None."""
    if actual.shape != expected.shape:
        return f"(rows, columns) is {actual.shape}, expected {expected.shape}"
    if _identical(actual, expected, ordered):
        return None
    pairs = zip(_rows(actual, ordered), _rows(expected, ordered), strict=True)
    for number, (got, wanted) in enumerate(pairs, start=1):
        if got != wanted and not all(map(_equal, got, wanted)):
            return f"row {number} is {got}, expected {wanted}"
    return None


def _identical(actual, expected, ordered):
    """Settles most large results inside Arrow. False only means that a closer look is needed."""
    if actual.num_rows < 100:
        return False
    names = [str(position) for position in range(actual.num_columns)]
    actual, expected = actual.rename_columns(names), expected.rename_columns(names)
    try:
        # Both ways, so that a cast which rounds cannot hide a difference.
        converted = expected.cast(actual.schema)
        if not converted.cast(expected.schema).equals(expected):
            return False
        if not ordered:
            keys = [(name, "ascending") for name in names]
            actual, converted = actual.sort_by(keys), converted.sort_by(keys)
    except pa.ArrowException:
        return False
    return actual.equals(converted)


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
