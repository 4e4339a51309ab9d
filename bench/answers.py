"""Compares an engine's answer with DuckDB's."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal

import pyarrow as pa

from bench.suite import Query

Row = tuple[object, ...]

FLOAT_TOLERANCE = 1e-9


class WrongAnswerError(AssertionError):
    """An answer differs from DuckDB's."""


def check(
    query: Query, actual: pa.Table, expected: pa.Table, tolerance: float = FLOAT_TOLERANCE
) -> None:
    """Raises `WrongAnswerError` unless the rows are the same, in an order that the query allows.

    Values are compared, not types or column names. They must be equal, except that where DuckDB
    gives a float they may differ by the relative `tolerance`.
    """
    if actual.shape != expected.shape:
        raise WrongAnswerError(
            f"{query.name}: (rows, columns) is {actual.shape}, expected {expected.shape}"
        )
    # Rows that tie on the sort keys may come in any order, so order and content are checked apart.
    keys = _sort_keys(query, expected.column_names)
    _compare(
        f"{query.name}: sort key",
        _rows(actual.select(keys)),
        _rows(expected.select(keys)),
        tolerance,
    )
    # Floats come last, so that their rounding decides a row's place only if nothing else does.
    columns = sorted(
        range(expected.num_columns), key=lambda n: pa.types.is_floating(expected.field(n).type)
    )

    def place(row: Row) -> list[tuple[bool, object]]:
        return [(row[n] is None, row[n]) for n in columns]

    _compare(
        f"{query.name}: sorted row",
        sorted(_rows(actual), key=place),
        sorted(_rows(expected), key=place),
        tolerance,
    )


def _sort_keys(query: Query, names: Sequence[str]) -> list[int]:
    """The columns of the outermost ORDER BY, which must give their names or positions."""
    outer, nested = query.sql.lower(), 1
    while nested:
        outer, nested = re.subn(r"\([^()]*\)", "?", outer)
    clause = re.search(r"\border\s+by\s(.*?)(\blimit\b|$)", outer, re.DOTALL)
    if clause is None:
        return []
    keys = [item.split()[0] for item in clause[1].split(",")]
    if unknown := [key for key in keys if not key.isdigit() and key not in names]:
        raise ValueError(f"{query.name} sorts by {unknown}, which are not among its results")
    return [int(key) - 1 if key.isdigit() else names.index(key) for key in keys]


def _rows(table: pa.Table) -> list[Row]:
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


def _compare(what: str, actual: Sequence[Row], expected: Sequence[Row], tolerance: float) -> None:
    for n, (got, wanted) in enumerate(zip(actual, expected, strict=True), start=1):
        if not all(_equal(a, b, tolerance) for a, b in zip(got, wanted, strict=True)):
            raise WrongAnswerError(f"{what} {n} is {got}, expected {wanted}")


def _equal(actual: object, expected: object, tolerance: float) -> bool:
    if isinstance(expected, float) and isinstance(actual, int | float | Decimal):
        both_nan = math.isnan(actual) and math.isnan(expected)
        return both_nan or math.isclose(actual, expected, rel_tol=tolerance)
    return actual == expected
