"""The commands `sql`, `load`, `demo` and `standalone`."""

import os
import subprocess
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bench.cluster import Cluster
from tests.harness import Client, Plan


@pytest.fixture
def parquet(tmp_path):
    def write(name, **columns):
        pq.write_table(pa.table(columns), tmp_path / name)
        return tmp_path / name

    return write


def assert_succeeded(result):
    assert result.returncode == 0, result.stderr


def assert_refused(result, word):
    assert result.returncode != 0
    assert word in result.stderr
    assert "panicked" not in result.stderr


@pytest.mark.usefixtures("db")
def test_sql_runs_a_script(cluster):
    script = """CREATE TABLE t (s TEXT); INSERT INTO t VALUES ('a;b');
                SELECT upper(s) AS loud FROM t;"""
    result = cluster.run("sql", "-c", script)
    assert_succeeded(result)
    assert "loud" in result.stdout
    assert "A;B" in result.stdout


def test_sql_stops_at_the_first_error(cluster, db):
    script = "CREATE TABLE t (a INT); SELECT * FROM nowhere; INSERT INTO t VALUES (1)"
    assert_refused(cluster.run("sql", "-c", script), "nowhere")
    assert db.count("t") == 0


def test_load_creates_a_missing_table(cluster, db, parquet):
    files = [
        parquet("one.parquet", a=[1, 2], s=["x", None]),
        parquet("two.parquet", a=[3], s=["z"]),
    ]
    assert_succeeded(cluster.run("load", "t", *files))
    assert db.rows("SELECT * FROM t ORDER BY a") == [(1, "x"), (2, None), (3, "z")]


@pytest.mark.usefixtures("events")
def test_load_appends_by_column_name(cluster, db, parquet):
    file = parquet("more.parquet", others=["new"] * 3, a=[5, 15, 99])
    assert_succeeded(cluster.run("load", "events", file))
    assert db.rows("SELECT a FROM events WHERE others = 'new' ORDER BY a") == [(5,), (15,), (99,)]


@pytest.mark.parametrize("fault", ["cut off", "empty", "missing"])
def test_load_with_one_bad_file_adds_nothing(cluster, db, parquet, fault):
    db.execute("CREATE TABLE t (a INT)")
    good, bad = parquet("good.parquet", a=range(1000)), parquet("bad.parquet", a=range(1000))
    if fault == "missing":
        bad.unlink()
    else:
        os.truncate(bad, bad.stat().st_size // 2 if fault == "cut off" else 0)
    assert_refused(cluster.run("load", "t", good, bad), "bad.parquet")
    assert db.count("t") == 0


def test_load_that_fails_midway_creates_no_table(cluster, db, parquet):
    good, bad = parquet("good.parquet", a=range(50000)), parquet("bad.parquet", a=range(1000))
    # The footer stays valid, so the fault shows only after the first file has been sent.
    with bad.open("r+b") as file:
        file.seek(4)
        file.write(b"\xff" * 64)
    assert_refused(cluster.run("load", "t", good, bad), "bad.parquet")
    assert "t" not in db.tables()


def test_load_checks_page_checksums(cluster, db, tmp_path):
    file, marker = tmp_path / "flipped.parquet", b"a value to damage"
    table = pa.table({"text": [marker.decode()]})
    pq.write_table(
        table, file, compression="none", write_statistics=False, write_page_checksum=True
    )
    file.write_bytes(file.read_bytes().replace(marker, marker.upper()))
    assert_refused(cluster.run("load", "t", file), "flipped.parquet")
    assert "t" not in db.tables()


def test_load_refuses_to_lose_digits(cluster, db, parquet):
    db.execute("CREATE TABLE t (price DECIMAL(9,2))")
    file = parquet("prices.parquet", price=[Decimal("1.500"), Decimal("1.505")])
    assert_refused(cluster.run("load", "t", file), "price")
    assert db.count("t") == 0


def test_demo_without_a_terminal_prints_a_plan_and_cleans_up(binary, tmp_path):
    result = subprocess.run(
        [binary, "demo"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        timeout=120,
    )
    assert_succeeded(result)
    assert "GROUP BY" in result.stdout.upper()
    kept, total = Plan([line.strip("| ") for line in result.stdout.splitlines()]).partitions
    assert 0 < kept < total
    assert list(tmp_path.iterdir()) == []


def test_standalone_keeps_its_data(binary, tmp_path):
    with Cluster(binary, tmp_path, datanodes=0) as server:
        script = "CREATE TABLE t (a INT); INSERT INTO t VALUES (4), (5)"
        assert_succeeded(server.run("sql", "-c", script))
        server.kill()
        assert_refused(server.run("sql", "-c", "SELECT 1"), server.url.removeprefix("grpc://"))
        server.start()
        with Client(server) as db:
            assert db.value("SELECT sum(a) FROM t") == 9
