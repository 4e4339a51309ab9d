"""Every Arrow type is stored and read back, from the cache and from Parquet."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

from bench.cluster import Cluster
from tests.harness import scratch_client

TEXT = ["", "naïve 東京 🦆", None, "x" * 300]
BYTES = [b"", b"\x00\xff", None, b"y" * 300]
LISTS = [[], [1, None, 3], None, [4]]
MOMENTS = [
    datetime(1, 1, 1),
    datetime(1969, 12, 31, 23, 59, 59, 999999),
    None,
    datetime(9999, 1, 1),
]


def integers(type):
    low = -(1 << type.bit_width - 1) if pa.types.is_signed_integer(type) else 0
    return pa.array([low, low + (1 << type.bit_width) - 1, None, 1], type)


def decimals(type):
    largest = Decimal("9" * (type.precision - type.scale) + "." + "9" * type.scale)
    return pa.array([largest, largest.copy_negate(), None, Decimal(0)], type)


SIGNED = [pa.int8(), pa.int16(), pa.int32(), pa.int64()]
UNSIGNED = [pa.uint8(), pa.uint16(), pa.uint32(), pa.uint64()]
UNION_TAGS = pa.array([0, 1, 1, 0], pa.int8())

STORED_AS_GIVEN = [
    pa.array([True, False, None, True]),
    *map(integers, SIGNED + UNSIGNED),
    pa.array([1.5, float("-inf"), None, 2.0**127], pa.float32()),
    pa.array([5e-324, float("inf"), None, -1.7976931348623157e308]),
    *map(decimals, [pa.decimal128(9, 2), pa.decimal128(38, 10), pa.decimal256(60, 5)]),
    pa.array([Decimal(1200), None, Decimal(-9999900), Decimal(0)], pa.decimal128(5, -2)),
    pa.array(TEXT),
    pa.array(BYTES),
    pa.array([b"abc", b"\x00\x00\x00", None, b"xyz"], pa.binary(3)),
    pa.array([date.min, date(1969, 12, 31), None, date.max]),
    pa.array(MOMENTS, pa.timestamp("us")),
    pa.array([time.min, time(12, 30), None, time.max], pa.time64("us")),
    pa.array([timedelta(0), timedelta(days=-3), None, timedelta(microseconds=1)]),
    pa.array([(1, 2, 3), (-14, 0, 10**15 + 1), None, (0, 0, 0)], pa.month_day_nano_interval()),
    pa.array(LISTS, pa.list_(pa.int32())),
    pa.array([[1.0, 2.0], [None, 0.5], None, [3.0, 4.0]], pa.list_(pa.float32(), 2)),
    pa.array([{"x": 1, "tags": ["a"]}, {"x": None, "tags": []}, None, {"x": 2, "tags": None}]),
    pa.array([[], [("k", 1), ("l", None)], None, [("k", 2)]], pa.map_(pa.string(), pa.int32())),
    pa.UnionArray.from_sparse(UNION_TAGS, [pa.array([1, 2, 3, None]), pa.array(list("abcd"))]),
    pa.UnionArray.from_dense(
        UNION_TAGS, pa.array([0, 0, 1, 1], pa.int32()), [pa.array([1, 2]), pa.array(["a", None])]
    ),
]
MADE_PLAIN = [
    (pa.array(TEXT, pa.large_string()), pa.string()),
    (pa.array(TEXT, pa.string_view()), pa.string()),
    (pa.array(TEXT).dictionary_encode(), pa.string()),
    (pa.array(BYTES, pa.binary_view()), pa.binary()),
]
CASES = [(array, array.type) for array in STORED_AS_GIVEN] + MADE_PLAIN


@pytest.fixture(scope="module")
def uncached_cluster(binary, tmp_path_factory):
    with Cluster(binary, tmp_path_factory.mktemp("uncached"), 0, ["--cache", "0"]) as cluster:
        yield cluster


@pytest.fixture(scope="module", params=["cluster", "uncached_cluster"])
def any_cluster(request, cluster, uncached_cluster):
    return cluster if request.param == "cluster" else uncached_cluster


@pytest.mark.parametrize(("array", "type"), CASES, ids=[str(array.type) for array, _ in CASES])
def test_values_come_back_unchanged(any_cluster, array, type):
    values = array.to_pylist()
    with scratch_client(any_cluster) as db:
        db.ingest("t", pa.table({"id": range(len(array)), "v": array}), mode="create")
        whole = db.arrow("SELECT v FROM t ORDER BY id")["v"]
        filtered = db.arrow("SELECT v FROM t WHERE id % 2 = 1 ORDER BY id")["v"]
    assert whole.type == type
    assert whole.to_pylist() == values
    assert filtered.to_pylist() == values[1::2]


def test_sql_types_and_their_literals(db):
    columns = [
        ("BOOLEAN", "true", pa.bool_(), True),
        ("SMALLINT", "-32768", pa.int16(), -32768),
        ("INT", "2147483647", pa.int32(), 2147483647),
        ("BIGINT", "-9223372036854775808", pa.int64(), -(2**63)),
        ("REAL", "0.5", pa.float32(), 0.5),
        ("DOUBLE", "0.1", pa.float64(), 0.1),
        (
            "DECIMAL(22,2)",
            "10000000000000000000.01",
            pa.decimal128(22, 2),
            Decimal("10000000000000000000.01"),
        ),
        ("TEXT", "'it''s'", pa.string(), "it's"),
        ("VARCHAR(3)", "'äöü'", pa.string(), "äöü"),
        ("BYTEA", "X'00ff'", pa.binary(), b"\x00\xff"),
        ("DATE", "'2024-02-29'", pa.date32(), date(2024, 2, 29)),
        ("TIMESTAMP", "'9999-12-31 23:59:59.999999'", pa.timestamp("us"), datetime.max),
    ]
    names, literals, types, values = zip(*columns, strict=True)
    db.execute(f"CREATE TABLE t ({', '.join(f'c{n} {name}' for n, name in enumerate(names))})")
    db.execute(f"INSERT INTO t VALUES ({', '.join(literals)})")
    assert db.arrow("SELECT * FROM t").schema.types == list(types)
    assert db.rows("SELECT * FROM t") == [values]


def test_timestamp_with_time_zone_is_an_instant_in_utc(db):
    db.execute("CREATE TABLE t (ts TIMESTAMP WITH TIME ZONE)")
    db.execute("INSERT INTO t VALUES ('2024-06-01 12:00:00+05:30')")
    column = db.arrow("SELECT ts FROM t")["ts"]
    assert column.type in (pa.timestamp("us", "+00:00"), pa.timestamp("us", "UTC"))
    assert column.to_pylist() == [datetime(2024, 6, 1, 6, 30, tzinfo=UTC)]


@pytest.mark.parametrize(
    ("expression", "type"),
    [
        ("i + i", pa.int32()),
        ("i + 1", pa.int64()),
        ("i / 2", pa.int64()),
        ("d / 2", pa.float64()),
        ("sum(i)", pa.int64()),
        ("avg(i)", pa.float64()),
        ("avg(d)", pa.float64()),
        ("min(s)", pa.string()),
        ("upper(s)", pa.string()),
        ("CAST(i AS VARCHAR)", pa.string()),
    ],
)
def test_result_types(db, expression, type):
    db.execute("CREATE TABLE t (i INT, d DECIMAL(9,2), s TEXT)")
    db.execute("INSERT INTO t VALUES (7, 1.25, 'a')")
    assert db.arrow(f"SELECT {expression} FROM t").schema.types == [type]
