"""Generated queries, against DuckDB. For long runs, use `python -m tests.differential`."""

import pyarrow as pa
import pytest

from tests.differential.compare import difference
from tests.differential.runner import mismatches

NAN = float("nan")


@pytest.mark.parametrize("seed", [1, 2])
def test_generated_queries(cluster, tmp_path, seed):
    reports = list(mismatches(cluster, seed, 200, tmp_path))
    if reports:
        pytest.fail("\n\n".join([f"{len(reports)} mismatches", *reports]), pytrace=False)


@pytest.mark.parametrize(
    ("actual", "expected", "ordered", "same"),
    [
        ([NAN, None, -0.0, 0.1 + 0.2], [0.3, 0.0, None, NAN], False, True),
        ([1, 2], [2, 1], True, False),
        ([1, 1, 2], [1, 2, 2], False, False),
        ([1], [1, 1], False, False),
        ([None], [0], False, False),
        ([NAN], [float("inf")], False, False),
        ([2**62], [2**62 + 1], False, False),
    ],
)
def test_the_comparison_itself(actual, expected, ordered, same):
    found = difference(pa.table({"v": actual}), pa.table({"v": expected}), ordered)
    assert (found is None) == same
