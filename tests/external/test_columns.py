"""The columns that come from an external table's folders, and from files that differ."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.harness import INVALID_ARGUMENT, fails


@pytest.mark.parametrize(
    ("folders", "values"),
    [
        (["-1", "7", "10"], [-1, 7, 10]),
        (["01", "09", "12"], [1, 9, 12]),
        (["01234", "99999"], ["01234", "99999"]),
        (["2024-02-29", "2024-03-01"], [date(2024, 2, 29), date(2024, 3, 1)]),
        (["true", "false"], [True, False]),
        (["1", "x"], ["1", "x"]),
        (["a%2Fb", "New York", "k=v", "é"], ["a/b", "New York", "k=v", "é"]),
        (["1", "__HIVE_DEFAULT_PARTITION__"], [1, None]),
    ],
)
def test_folders_become_typed_columns(lake, db, folders, values):
    for n, folder in enumerate(folders):
        lake.write(f"key={folder}/part.parquet", n % 3, n=[n])
    lake.create()
    assert db.rows("SELECT key FROM t ORDER BY n") == [(value,) for value in values]
    assert db.rows("SELECT n FROM t WHERE key = ?", values[:1]) == [(0,)]


def test_a_dataset_that_pyarrow_wrote(lake, db):
    data = pa.table({"n": range(8), "Year": [2023, 2024] * 4, "city": ["a b", "c/d", None, ""] * 2})
    pq.write_to_dataset(data, lake.folders[0], partition_cols=["Year", "city"])
    lake.create()
    assert db.arrow("SELECT * FROM t ORDER BY n") == data


def test_files_may_order_their_columns_freely_and_lack_some(lake, db):
    lake.write("a.parquet", 0, n=[1], s=["x"])
    lake.write("b.parquet", 1, s=["y"], n=[2])
    lake.write("c.parquet", 2, n=[3], more=[True])
    lake.create()
    assert db.rows("SELECT * FROM t ORDER BY n") == [
        (1, "x", None),
        (2, "y", None),
        (3, None, True),
    ]
    assert lake.numbers("s IS NULL") == [3]
    assert db.rows("SELECT count(s), count(more), max(s) FROM t") == [(2, 1, "y")]


MOMENT = datetime(2024, 1, 2, 3, 4, 5)


@pytest.mark.parametrize(
    ("one", "other", "united"),
    [
        (pa.array([1], pa.int8()), pa.array([1 << 40]), pa.int64()),
        (pa.array([-1], pa.int32()), pa.array([1 << 31], pa.uint32()), pa.int64()),
        (pa.array([-1]), pa.array([1 << 63], pa.uint64()), pa.decimal128(20, 0)),
        (pa.array([0.5], pa.float32()), pa.array([0.1]), pa.float64()),
        (pa.array([1]), pa.array([0.5]), pa.float64()),
        (pa.array([Decimal("123.4")]), pa.array([Decimal("1.234")]), pa.decimal128(6, 3)),
        (pa.array([MOMENT], pa.timestamp("ms")), pa.array([MOMENT]), pa.timestamp("us")),
        (pa.array(["a"], pa.large_string()), pa.array(["b"]).dictionary_encode(), pa.string()),
        (pa.array([None]), pa.array([date(2024, 1, 2)]), pa.date32()),
        (pa.array([[1]], pa.list_(pa.int8())), pa.array([[1000]]), pa.list_(pa.int64())),
    ],
    ids=lambda value: str(getattr(value, "type", value)),
)
def test_types_widen(lake, db, one, other, united):
    lake.write("a.parquet", 0, n=[1], v=one)
    lake.write("b.parquet", 1, n=[2], v=other)
    lake.create()
    column = db.arrow("SELECT v FROM t ORDER BY n")["v"]
    assert column.type == united
    assert column.to_pylist() == [*one.to_pylist(), *other.to_pylist()]


@pytest.mark.parametrize(
    ("one", "other"), [(1, "1"), (True, 1), (MOMENT, MOMENT.replace(tzinfo=UTC)), ([1], 1)]
)
def test_other_conflicts_name_both_files(lake, db, one, other):
    lake.write("a.parquet", 0, value=[one])
    lake.write("b.parquet", 1, value=[other])
    with fails(INVALID_ARGUMENT, "value", "a.parquet", "b.parquet"):
        lake.create()
    assert "t" not in db.tables()


def test_names_that_differ_in_case_are_never_half_read(lake, db):
    lake.write("a.parquet", 0, n=[1])
    lake.write("b.parquet", 1, N=[2])
    lake.create()
    assert lake.numbers() == [1, 2]
    assert lake.numbers("n = 2") == [2]


def test_a_file_with_a_column_twice_is_refused(lake):
    pq.write_table(pa.table([[1], [2]], names=["n", "n"]), lake.path("twice.parquet"))
    with fails(INVALID_ARGUMENT, "twice.parquet"):
        lake.create()
