"""A write is all or nothing, and readers see whole commits."""

from concurrent.futures import ThreadPoolExecutor

import adbc_driver_manager
import pyarrow as pa
import pytest

from tests.harness import (
    ABORTED,
    ALREADY_EXISTS,
    INVALID_ARGUMENT,
    Client,
    eventually,
    fails,
    ranges,
)
from tests.writing import file_count

BOUNDED = """CREATE TABLE t (a BIGINT NOT NULL) PARTITION BY RANGE (a) (
    PARTITION p0 VALUES LESS THAN (20000),
    PARTITION p1 VALUES LESS THAN (40000),
    PARTITION p2 VALUES LESS THAN (60000))"""
SCHEMA = pa.schema([("a", pa.int64())])


@pytest.fixture(autouse=True)
def table(db):
    db.execute(BOUNDED)
    db.execute("INSERT INTO t VALUES (1)")


def good_batches():
    """Rows for every partition, so that each datanode has begun a file before the fault."""
    for start in range(0, 60000, 10000):
        yield pa.record_batch([range(start, start + 10000)], SCHEMA)


@pytest.mark.parametrize(
    ("select", "cause"),
    [
        ("SELECT n FROM generate_series(1, 60000) n", "60000"),
        ("SELECT nullif(n, 59999) FROM generate_series(1, 59999) n", "null"),
        ("SELECT n + 1 / (n - 59999) FROM generate_series(1, 59999) n", "zero"),
    ],
)
def test_insert_that_fails_on_its_last_row_adds_nothing(db, select, cause):
    with fails(INVALID_ARGUMENT, cause):
        db.execute(f"INSERT INTO t {select}")
    assert db.rows("SELECT a FROM t") == [(1,)]


def test_insert_from_a_table_that_fails_on_one_datanode_adds_nothing(db):
    db.execute(f"CREATE TABLE source (a BIGINT) {ranges('a', 100, 50000)}")
    db.execute("INSERT INTO source VALUES (2), (30000), (70000)")
    with fails(INVALID_ARGUMENT, "70000"):
        db.execute("INSERT INTO t SELECT a FROM source")
    assert db.rows("SELECT a FROM t") == [(1,)]


@pytest.mark.parametrize(("last", "cause"), [(60000, "60000"), (None, "null")])
def test_ingest_that_fails_on_its_last_batch_adds_nothing(db, last, cause):
    data = pa.Table.from_batches([*good_batches(), pa.record_batch([[last]], SCHEMA)])
    with fails(INVALID_ARGUMENT, cause):
        db.ingest("t", data)
    assert db.rows("SELECT a FROM t") == [(1,)]


def test_ingest_that_the_client_abandons_adds_nothing(db):
    def batches():
        yield from good_batches()
        raise ValueError("the source broke")

    with pytest.raises((adbc_driver_manager.Error, ValueError), match="the source broke"):
        db.ingest("t", pa.RecordBatchReader.from_batches(SCHEMA, batches()))
    assert db.rows("SELECT a FROM t") == [(1,)]


def test_executemany_is_one_commit(db):
    with fails(INVALID_ARGUMENT, "60000"), db.connection.cursor() as cursor:
        cursor.executemany("INSERT INTO t VALUES (?)", [(2,), (30000,), (60000,)])
    assert db.rows("SELECT a FROM t") == [(1,)]


def test_concurrent_writes_all_land_and_are_seen_whole(cluster, db):
    writers, inserts = 4, 5

    def write():
        with Client(cluster) as writer:
            for _ in range(inserts):
                writer.execute("INSERT INTO t VALUES (2), (20000), (40000)")

    with ThreadPoolExecutor(writers) as pool:
        running = [pool.submit(write) for _ in range(writers)]
        seen = [db.count("t")]
        while not all(future.done() for future in running):
            seen.append(db.count("t"))
        for future in running:
            future.result()
    assert {count % 3 for count in seen} == {1}
    assert seen == sorted(seen)
    assert db.count("t") == 1 + 3 * writers * inserts


def test_each_row_of_parameters_sees_what_the_earlier_ones_inserted(db):
    db.execute("CREATE TABLE tags (id BIGINT PRIMARY KEY, name TEXT)")
    with db.connection.cursor() as cursor:
        cursor.executemany("INSERT INTO tags SELECT count(*), ? FROM tags", [("a",), ("b",)])
        with fails(ALREADY_EXISTS):
            cursor.executemany("INSERT INTO tags SELECT ?, 'c'", [(2,), (1,)])
    assert db.rows("SELECT * FROM tags ORDER BY id") == [(0, "a"), (1, "b")]


def test_replacing_a_table_by_a_query_of_it_loses_no_write(cluster, db):
    db.execute("CREATE TABLE old AS SELECT 1 AS n")
    slowly = """CREATE OR REPLACE TABLE old AS SELECT n FROM old
        WHERE n <= (SELECT count(*) FROM generate_series(1, 3000000) i WHERE md5(i::text) > '1')"""
    running = "SELECT 1 FROM system.queries WHERE sql LIKE 'CREATE OR%' AND state = 'running'"
    with Client(cluster) as other, ThreadPoolExecutor(1) as pool:
        replacing = pool.submit(other.execute, slowly)
        eventually(lambda: replacing.done() or db.rows(running))
        db.execute("INSERT INTO old VALUES (2)")
        error = replacing.exception()
    assert error is None or ABORTED in str(error)
    assert db.execute("CREATE OR REPLACE TABLE old AS SELECT n::INT AS n FROM old") == 2


@pytest.mark.parametrize(
    ("type", "fitting", "finer"),
    [
        ("DECIMAL(9,2)", "1.2300", "1.239"),
        ("TIMESTAMP(3)", "2024-01-31 10:00:00.123000", "2024-01-31 10:00:00.1234"),
        ("TIMESTAMP", "9999-01-31 10:00:00.123456", "9999-01-31 10:00:00.1234567"),
        ("DATE", "2024-01-31 00:00:00", "2024-01-31 10:00:00"),
    ],
)
def test_ingest_does_not_round_text(db, type, fitting, finer):
    db.execute(f"CREATE TABLE exact (v {type})")
    assert db.ingest("exact", pa.table({"v": [fitting, None]})) == 2
    with fails(INVALID_ARGUMENT, finer, "would lose digits"):
        db.ingest("exact", pa.table({"v": [finer]}))


@pytest.mark.parametrize("late", [[], [5, 1_100_000, None]], ids=["in order", "with stragglers"])
def test_long_runs_of_rows_in_order_are_stored_whole(db, late):
    bounds = [200_000 + 7, 400_000, 400_010, 1_700_000]
    db.execute(f"CREATE TABLE long (a BIGINT) {ranges('a', *bounds)}")
    rows = pa.chunked_array([pa.array(range(2_000_000)), pa.array(late, pa.int64())])
    db.ingest("long", pa.table({"a": rows}))
    total = sum(range(2_000_000)) + sum(filter(None, late))
    assert db.rows("SELECT count(*), sum(a) FROM long") == [(len(rows), total)]
    for bound in bounds:
        assert db.count(f"long WHERE a BETWEEN {bound - 2} AND {bound + 1}") == 4
    # One for each partition, and one more for that with over a segment's rows.
    assert file_count(db, "long") <= 6 + len(late)
