"""A write is all or nothing, and readers see whole commits."""

from concurrent.futures import ThreadPoolExecutor

import adbc_driver_manager
import pyarrow as pa
import pytest

from tests.harness import INVALID_ARGUMENT, Client, fails, ranges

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
