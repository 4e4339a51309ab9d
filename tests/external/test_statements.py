"""What an external table may be made of, and what may be done to it."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.harness import (
    ALREADY_EXISTS,
    INVALID_ARGUMENT,
    NOT_FOUND,
    PERMISSION_DENIED,
    UNIMPLEMENTED,
    fails,
)


def test_markers_and_hidden_files_are_skipped(lake):
    lake.write("part-0000", n=[1])
    lake.write("_day=1/part.parquet", n=[2])
    lake.path("_SUCCESS").touch()
    lake.path(".part-0000.crc").write_text("checksum")
    lake.path(".#lock").symlink_to("nothing")
    for name in [".hidden.parquet", "_temporary/0/part.parquet", ".staging/part.parquet"]:
        lake.write(name, n=[99])
    lake.create()
    assert lake.numbers() == [1, 2]


@pytest.mark.parametrize("content", [b"PAR1", b"a,b\n1,2\n" * 9, b"\xff" * 99 + b"PAR1"])
def test_a_file_that_is_not_parquet_is_named(lake, content):
    lake.write("good.parquet", n=[1])
    lake.path("bad.parquet").write_bytes(content)
    with fails(INVALID_ARGUMENT, "bad.parquet"):
        lake.create()


def test_a_location_may_be_one_file(lake):
    lake.write("a.parquet", n=[1])
    lake.write("b.parquet", n=[2])
    lake.create("b.parquet")
    assert lake.numbers() == [2]


@pytest.mark.parametrize(
    "statement",
    [
        "INSERT INTO t VALUES (2)",
        "UPDATE t SET n = 2",
        "DELETE FROM t",
        "TRUNCATE t",
        "ALTER TABLE t ADD COLUMN s TEXT",
        "CREATE INDEX by_n ON t (n)",
    ],
)
def test_an_external_table_is_read_only(lake, db, statement):
    lake.write("a.parquet", n=[1])
    lake.create()
    with fails(INVALID_ARGUMENT, "external"):
        db.execute(statement)
    assert lake.numbers() == [1]


def test_ingest_is_refused_and_dropping_keeps_the_files(lake, db):
    file = lake.write("a.parquet", n=[1])
    lake.create()
    with fails(INVALID_ARGUMENT, "external"):
        db.ingest("t", pa.table({"n": [2]}))
    with fails(ALREADY_EXISTS):
        lake.create()
    statement = db.value("SHOW CREATE TABLE t")
    db.execute("DROP TABLE t")
    assert list(file.parent.iterdir()) == [file]
    db.execute(statement)
    assert lake.numbers() == [1]


@pytest.mark.parametrize(
    ("clause", "status", "word"),
    [
        ("STORED AS PARQUET LOCATION 'nowhere/x/'", NOT_FOUND, "nowhere"),
        ("STORED AS PARQUET LOCATION 'lake/nothing/'", NOT_FOUND, "lake/nothing"),
        ("STORED AS PARQUET LOCATION 'lake/../'", INVALID_ARGUMENT, "LOCATION"),
        ("STORED AS PARQUET LOCATION '/lake'", INVALID_ARGUMENT, "LOCATION"),
        ("STORED AS PARQUET LOCATION ''", INVALID_ARGUMENT, "LOCATION"),
        ("STORED AS CSV LOCATION 'lake/'", UNIMPLEMENTED, "PARQUET"),
    ],
)
def test_bad_definitions(db, clause, status, word):
    with fails(status, word):
        db.execute(f"CREATE EXTERNAL TABLE t {clause}")


@pytest.fixture
def outside(tmp_path):
    pq.write_table(pa.table({"n": [99]}), tmp_path / "outside.parquet")
    return tmp_path / "outside.parquet"


@pytest.mark.parametrize("below", ["", "link"])
@pytest.mark.parametrize("to_folder", [False, True])
def test_no_link_leads_out_of_a_mount(lake, outside, below, to_folder):
    lake.path("link").symlink_to(outside.parent if to_folder else outside)
    with fails(PERMISSION_DENIED, "link", "out of its mount"):
        lake.create(below)


def test_a_file_that_becomes_a_link_out_is_not_read(lake, outside):
    file = lake.write("a.parquet", n=[1])
    lake.create()
    file.unlink()
    file.symlink_to(outside)
    with fails(PERMISSION_DENIED, "a.parquet"):
        lake.numbers()


def test_links_inside_a_mount_are_followed(lake):
    lake.path("current/a.parquet").symlink_to(lake.write("archive/a.parquet", n=[1]))
    lake.create("current")
    assert lake.numbers() == [1]
