"""Files, mounts and datanodes that come, change and go under an external table."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import adbc_driver_manager
import pyarrow as pa
import pytest

from tests.external.lake import Lake, mount_of, mounted_cluster
from tests.harness import INVALID_ARGUMENT, UNAVAILABLE, Client, eventually, fails


@pytest.mark.parametrize("node", [0, 1])
def test_a_copy_that_changes_becomes_a_file_of_its_own(lake, node):
    shutil.copy(lake.write("part.parquet", 0, n=[1]), lake.path("part.parquet", 1))
    lake.create()
    lake.write("part.parquet", node, n=[2])
    lake.refresh()
    assert lake.numbers() == [1, 2]
    lake.path("part.parquet", node).unlink()
    lake.refresh()
    assert lake.numbers() == [1]


def test_refresh_finds_added_and_removed_files_and_new_columns(lake, db):
    first = lake.write("a.parquet", 0, n=pa.array([1], pa.int8()))
    lake.create()
    second = lake.write("day=2/b.parquet", 2, n=[1000], s=["new"])
    lake.refresh()
    assert db.rows("SELECT * FROM t ORDER BY n") == [(1, None, None), (1000, "new", 2)]
    first.unlink()
    lake.refresh()
    assert lake.numbers() == [1000]
    second.unlink()
    lake.refresh()
    assert lake.numbers() == []


def test_a_refresh_that_fails_leaves_the_table_as_it_was(lake):
    lake.write("a.parquet", n=[1])
    lake.create()
    lake.write("b.parquet", n=["text"])
    with fails(INVALID_ARGUMENT, "a.parquet", "b.parquet"):
        lake.refresh()
    assert lake.numbers() == [1]


@pytest.mark.parametrize(
    ("query", "before", "after"),
    [
        ("SELECT sum(n) FROM t", 6, 24),
        ("SELECT max(n) FROM t", 3, 9),
        ("SELECT count(*) FROM t WHERE n > 5", 0, 3),
        ("SELECT n FROM t ORDER BY n DESC LIMIT 1", 3, 9),
        ("SELECT count(*) FROM t JOIN (VALUES (8)) v(n) USING (n)", 0, 1),
    ],
)
def test_a_file_rewritten_with_its_old_size_and_time_is_read_anew(lake, db, query, before, after):
    file = lake.write("a.parquet", n=[1, 2, 3])
    lake.create()
    assert db.value(query) == before
    old, content = file.stat(), lake.write(".next", n=[7, 8, 9]).read_bytes()
    assert len(content) == old.st_size
    file.write_bytes(content)
    os.utime(file, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert db.value(query) == after


def test_explain_analyze_follows_a_changed_file(lake, db):
    lake.write("a.parquet", n=[1])
    lake.create()
    lake.write("a.parquet", n=[1, 2])
    assert db.analyze("SELECT n FROM t").rows_to_frontend == 2


def test_a_file_that_is_replaced_during_queries_is_read_in_one_state(shared_cluster, lake, db):
    def replace():
        with Client(shared_cluster) as other:
            for n in range(1, 10):
                lake.write("a.parquet", n=[n] * 100, m=[n] * 100)
                assert other.value("SELECT max(n) FROM t") == n

    lake.write("a.parquet", n=[0] * 100, m=[0] * 100)
    lake.create()
    with ThreadPoolExecutor() as pool:
        replacing = pool.submit(replace)
        while not replacing.done():
            # A query may give up on a file that keeps changing.
            try:
                assert db.rows("SELECT count(*), sum(n - m) FROM t") == [(100, 0)]
            except adbc_driver_manager.Error as error:
                if "was changed" not in str(error):
                    raise
        replacing.result()


def test_rows_from_other_nodes_do_not_outrun_a_change(lake, db):
    for node in range(3):
        lake.write(f"{node}.parquet", node, n=[node])
    lake.create()
    for n in range(3, 9):
        lake.write(f"{n % 3}.parquet", n % 3, n=[n])
        assert sorted(db.rows("SELECT n FROM t")) == [(n - 2,), (n - 1,), (n,)]


def test_a_count_follows_changed_and_removed_files_without_a_refresh(lake, db):
    lake.write("a.parquet", 0, n=[1])
    second = lake.write("b.parquet", 1, n=[2])
    lake.create()
    assert db.count("t") == 2
    lake.write("a.parquet", 0, n=[1, 1, 1])
    assert db.count("t") == 4
    second.unlink()
    assert db.count("t") == 3


def test_files_are_noticed_periodically(binary, tmp_path):
    with mounted_cluster(binary, tmp_path, "100ms") as cluster, Client(cluster) as db:
        lake = Lake(cluster, db)
        first = lake.write("day=1/a.parquet", 0, n=[1])
        lake.create()
        lake.write("day=2/a.parquet", 1, n=[2])
        eventually(lambda: lake.numbers() == [1, 2])
        first.unlink()
        eventually(lambda: db.explain("SELECT * FROM t").partitions == (1, 1))
        assert lake.numbers() == [2]


@pytest.mark.parametrize("loss", ["node", "flag", "folder", "volume"])
def test_a_lost_node_or_mount_fails_the_query_by_name(binary, tmp_path, loss):
    with mounted_cluster(binary, tmp_path, "100ms") as cluster, Client(cluster) as db:
        lake, lost = Lake(cluster, db), cluster.datanodes[1]
        lake.write("day=1/a.parquet", 0, n=[1])
        lake.write("day=2/a.parquet", 1, n=[2])
        shutil.copy(lake.write("day=3/a.parquet", 2, n=[3]), lake.path("day=3/a.parquet", 1))
        lake.create()
        assert lake.numbers() == [1, 2, 3]

        command, away = lost.command, tmp_path / "away"
        if loss in ("folder", "volume"):
            mount_of(lost).rename(away)
        else:
            lost.kill()
        if loss == "volume":
            mount_of(lost).mkdir()
        elif loss == "flag":
            lost.command = command[:-2]
            lost.start()
        names = [lost.url.partition("://")[2], *(["lake"] if loss != "node" else [])]
        for statement in ["SELECT sum(n) FROM t", "REFRESH TABLE t", "SELECT count(*) FROM t"]:
            with fails(UNAVAILABLE, *names):
                db.rows(statement)
        assert lake.numbers("day = 1") == [1]
        if loss == "node":
            assert lake.numbers("day = 3") == [3]

        if away.exists():
            away.rename(mount_of(lost))
        lost.command = command
        cluster.kill()
        cluster.start()
        with Client(cluster) as again:
            assert again.value("SELECT sum(n) FROM t") == 6
