"""Compaction, collection and checkpoints; and damaged files and full disks."""

import contextlib
import resource
import shutil
import signal

import pyarrow as pa
import pytest
from pyarrow import parquet

from bench.cluster import Cluster
from tests.damage import DAMAGES, flip_bit
from tests.harness import (
    ALREADY_EXISTS,
    DATA_LOSS,
    RESOURCE_EXHAUSTED,
    Client,
    eventually,
    fails,
    scratch_client,
)
from tests.writing import (
    at_once,
    data_files,
    file_count,
    keyed,
    paused_ingest,
    second_frontend,
)

SHORT_GRACE = ["--grace", "1s"]
# Enough for two checkpoints, of which the second trims the log.
MANY_COMMITS = 300


@pytest.fixture(scope="module")
def brisk(binary, tmp_path_factory):
    """One process that soon collects files, and reads each from the disk every time."""
    with Cluster(binary, tmp_path_factory.mktemp("brisk"), 0, ["--cache", "0"], SHORT_GRACE) as one:
        yield one


@pytest.fixture
def brisk_db(brisk):
    eventually(lambda: not data_files(brisk))
    with scratch_client(brisk) as client:
        yield client


@pytest.fixture
def small_cluster(binary, tmp_path):
    with Cluster(binary, tmp_path, 1, ["--cache", "0"]) as cluster:
        yield cluster


def wait_for_collection(cluster):
    """Returns once a file that is dropped now has been deleted."""
    before = data_files(cluster)
    with Client(cluster) as db:
        db.execute("CREATE TABLE marker AS SELECT 1 AS a")
        marker = data_files(cluster) - before
        db.execute("DROP TABLE marker")
    assert marker
    eventually(lambda: not marker & data_files(cluster))


def log_entries(cluster):
    return sorted(cluster.frontend.data.rglob("log/*.json"))


def test_small_files_are_merged_in_sort_order_and_then_collected(brisk, brisk_db):
    db = brisk_db
    db.execute("CREATE TABLE t (a INT, b INT) ORDER BY (b DESC)")
    db.execute("CREATE INDEX by_a ON t (a)")
    for n in range(8):
        db.execute(f"INSERT INTO t VALUES ({n}, {n * 5 % 8})")
    eventually(lambda: file_count(db, "t") == 2 == len(data_files(brisk)))
    index, table = sorted(map(parquet.read_table, data_files(brisk)), key=lambda t: t.num_columns)
    assert index.column(0).to_pylist() == list(range(8))
    assert table.column(1).to_pylist() == list(reversed(range(8)))
    assert db.value("SELECT b FROM t WHERE a = 1") == 5


def test_a_large_file_is_not_written_again_for_a_few_rows(brisk, brisk_db):
    db = brisk_db
    db.execute("CREATE TABLE t AS SELECT n FROM generate_series(1, 5000) n")
    (large,) = data_files(brisk)
    for _ in range(8):
        db.execute("INSERT INTO t VALUES (0)")
    eventually(lambda: len(data_files(brisk)) == 2)
    assert large in data_files(brisk)


def test_compaction_changes_no_answer_and_fails_no_reader(brisk, brisk_db):
    brisk_db.execute("CREATE TABLE t (id INT PRIMARY KEY, v INT) CLUSTERED INTO 2 SHARDS")
    inserts = 24

    def work(client, number):
        seen = 0
        while seen < 2 * inserts:
            if number == 0:
                client.execute(f"INSERT INTO t VALUES ({seen}, 1), ({seen + 1}, -1)")
            ((rows, keys, total),) = client.rows("SELECT count(*), max(id) + 1, sum(v) FROM t")
            assert rows >= seen
            assert rows == 0 or (keys, total) == (rows, 0)
            seen = rows

    with second_frontend(brisk) as other:
        at_once([brisk, other], work)
    eventually(lambda: file_count(brisk_db, "t") < 16)


def test_files_of_dropped_data_and_failed_writes_are_collected(brisk, brisk_db):
    db = brisk_db
    db.execute("CREATE TABLE t (a INT PRIMARY KEY) PARTITION BY RANGE (a) EVERY (10)")
    db.execute("INSERT INTO t SELECT n FROM generate_series(0, 29) n")
    db.execute("CREATE INDEX by_a ON t (a); DROP INDEX by_a")
    db.execute("ALTER TABLE t DROP PARTITION p0; DELETE FROM t WHERE a = 15")
    with fails(ALREADY_EXISTS):
        db.execute("INSERT INTO t SELECT n FROM generate_series(29, 59) n")
    eventually(lambda: len(data_files(brisk)) == 2)
    assert db.rows("SELECT count(*), sum(a) FROM t") == [(19, sum(range(10, 30)) - 15)]


def test_long_statements_keep_their_files(brisk, brisk_db):
    db, rows = brisk_db, 40_000
    db.execute("CREATE TABLE old (a INT) PARTITION BY RANGE (a) EVERY (2000)")
    db.execute(f"INSERT INTO old SELECT n FROM generate_series(1, {rows}) n")
    db.execute("CREATE TABLE new (a BIGINT)")
    files = data_files(brisk)
    with Client(brisk) as reader, reader.connection.cursor() as cursor:
        # Too wide for the buffers on its way, so the scan waits for the client.
        cursor.adbc_statement.set_options(**{"adbc.rpc.result_queue_size": "1"})
        cursor.execute("SELECT a, lpad(CAST(a AS TEXT), 2000) FROM old")
        with paused_ingest(brisk, "new", pa.table({"a": range(5000)})):
            db.execute("DROP TABLE old")
            # Each of the frontend's holds is a commit, and four of them take a grace period.
            dropped = int(log_entries(brisk)[-1].stem)
            eventually(lambda: int(log_entries(brisk)[-1].stem) > dropped + 14)
            assert files <= data_files(brisk)
        assert sum(batch.num_rows for batch in cursor.fetch_record_batch()) == rows
    eventually(lambda: not files & data_files(brisk))
    assert db.value("SELECT count(DISTINCT a) FROM new") == 5000


@pytest.mark.parametrize("datanode", ["restarts", "stays up"])
def test_a_catalog_that_is_older_than_its_stores_costs_no_file(binary, tmp_path, datanode):
    with Cluster(binary, tmp_path, 1, frontend_args=SHORT_GRACE) as cluster:
        catalog, old, new = cluster.frontend.data, tmp_path / "old", tmp_path / "new"
        with Client(cluster) as db:
            db.execute("CREATE TABLE t (a INT)")
            shutil.copytree(catalog, old)
            for n in range(5):
                db.execute(f"INSERT INTO t VALUES ({n})")
        (cluster if datanode == "restarts" else cluster.frontend).kill()
        files = data_files(cluster)
        catalog.rename(new)
        old.rename(catalog)

        cluster.start()
        with Client(cluster) as db:
            for _ in range(10):
                db.execute("CREATE OR REPLACE VIEW v AS SELECT 1")
        wait_for_collection(cluster)
        assert files <= data_files(cluster)

        cluster.kill()
        shutil.rmtree(catalog)
        new.rename(catalog)
        cluster.start()
        with Client(cluster) as db:
            assert db.value("SELECT sum(a) FROM t") == 10


@pytest.mark.parametrize("store", ["is up", "returns late"])
def test_a_catalog_that_lacks_only_its_last_write_costs_no_file(binary, tmp_path, store):
    with Cluster(binary, tmp_path, 1, frontend_args=SHORT_GRACE) as cluster:
        catalog, old, new = cluster.frontend.data, tmp_path / "old", tmp_path / "new"
        with Client(cluster) as db:
            db.execute("CREATE TABLE t (a INT)")
            shutil.copytree(catalog, old)
            db.execute("INSERT INTO t VALUES (7)")
        cluster.kill()
        files = data_files(cluster)
        catalog.rename(new)
        old.rename(catalog)

        (cluster if store == "is up" else cluster.frontend).start()
        with Client(cluster) as db:
            for _ in range(10):
                db.execute("CREATE OR REPLACE VIEW v AS SELECT 1")
            cluster.start()
            eventually(lambda: db.count("system.nodes WHERE status = 'up'"))
        wait_for_collection(cluster)
        assert files <= data_files(cluster)
        assert "lacks commits" in cluster.frontend.log.read_text()

        cluster.kill()
        shutil.rmtree(catalog)
        new.rename(catalog)
        cluster.start()
        with Client(cluster) as db:
            assert db.value("SELECT a FROM t") == 7


def test_restarts_are_not_taken_for_lost_commits(binary, tmp_path):
    with Cluster(binary, tmp_path, 1, frontend_args=SHORT_GRACE) as cluster:
        with Client(cluster) as db:
            db.execute("CREATE TABLE t AS SELECT 1 AS a")
        cluster.kill()
        for _ in range(3):
            cluster.frontend.start()
            with Client(cluster) as db:
                db.execute("CREATE OR REPLACE VIEW v AS SELECT 1")
            cluster.kill()
        cluster.start()
        with Client(cluster) as db:
            db.execute("DROP TABLE t")
        eventually(lambda: not data_files(cluster))
        eventually(lambda: len(list(cluster.datanodes[0].data.glob("seen/*"))) == 1)
        assert "lacks commits" not in cluster.frontend.log.read_text()


def test_concurrent_commits_share_log_entries(small_cluster):
    writers, commits = 16, 5

    def work(client, number):
        for n in range(commits):
            client.execute(f"CREATE TABLE t_{number}_{n} (a INT)")

    at_once([small_cluster] * writers, work)
    assert len(log_entries(small_cluster)) < writers * commits
    with Client(small_cluster) as db:
        assert len(db.tables()) == writers * commits


def test_the_log_is_trimmed_behind_a_frontend_that_has_stalled(small_cluster):
    cluster = small_cluster
    with keyed(cluster, "once") as db:
        db.execute("CREATE TABLE t AS SELECT 1 AS a")
    with second_frontend(cluster) as stalled, Client(stalled) as late, Client(cluster) as db:
        late.execute("INSERT INTO t VALUES (2)")
        stalled.signal(signal.SIGSTOP)
        head = log_entries(cluster)[-1]
        for n in range(MANY_COMMITS):
            db.execute(f"CREATE OR REPLACE VIEW v AS SELECT sum(a) + {n} FROM t")
        eventually(lambda: int(log_entries(cluster)[0].stem) > int(head.stem) + 1)
        stalled.signal(signal.SIGCONT)
        late.execute("INSERT INTO t VALUES (4)")
        assert late.value("SELECT * FROM v") == db.value("SELECT * FROM v") == MANY_COMMITS + 6
    cluster.kill()
    cluster.start()
    with keyed(cluster, "once") as db:
        assert db.execute("CREATE TABLE t AS SELECT 1 AS a") == 1
        assert db.value("SELECT * FROM v") == MANY_COMMITS + 6

    cluster.kill()
    checkpoint = max(cluster.frontend.data.glob("checkpoints/*.json"))
    flip_bit(checkpoint, -10)
    with pytest.raises(RuntimeError, match=f"checkpoints/{checkpoint.name} is damaged"):
        cluster.start()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda entry: flip_bit(entry, -10), "damaged"),
        (lambda entry: entry.write_bytes(b""), "damaged"),
        (lambda entry: shutil.copy(min(entry.parent.iterdir()), entry), "damaged"),
        (lambda entry: entry.unlink(), "missing"),
    ],
    ids=["a bit", "emptied", "another entry", "deleted"],
)
def test_a_frontend_does_not_start_on_a_damaged_log(small_cluster, damage, cause):
    with Client(small_cluster) as db:
        db.execute("CREATE TABLE t (a INT); CREATE TABLE u (a INT)")
    small_cluster.frontend.kill()
    entry = log_entries(small_cluster)[-2]
    damage(entry)
    with pytest.raises(RuntimeError, match=f"{entry.name} is {cause}"):
        small_cluster.start()


def flip_a_footer_bit(file):
    flip_bit(file, -50)


@pytest.mark.parametrize("damage", [*DAMAGES, flip_a_footer_bit])
def test_a_damaged_file_is_an_error_that_names_it(small_cluster, damage):
    with Client(small_cluster) as db:
        db.execute("CREATE TABLE t AS SELECT n, n * n AS a FROM generate_series(1, 500) n")
        (file,) = data_files(small_cluster)
        damage(file)
        for statement in ["SELECT sum(a) FROM t", "DELETE FROM t WHERE a = 4"]:
            with fails(DATA_LOSS, file.name):
                db.rows(statement)
        # These are pruned to the new file.
        db.execute("INSERT INTO t VALUES (-1, -1), (-2, -2)")
        assert db.execute("UPDATE t SET n = 0 WHERE a = -1") == 1
        assert db.execute("DELETE FROM t WHERE a < 0") == 2
        assert db.execute("TRUNCATE t") == 500


@contextlib.contextmanager
def full_disk(server, largest_file):
    """Makes a server's writes fail beyond a size. It is restarted, to ignore SIGXFSZ."""
    server.kill()
    command = server.command
    server.command = ["sh", "-c", 'trap "" XFSZ; exec "$@"', "sh", *command]
    server.start()
    server.command = command
    _, hard = limits = resource.prlimit(server.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (largest_file, hard))
    yield
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, limits)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
@pytest.mark.parametrize("disk", ["store", "catalog"])
def test_a_full_disk_fails_the_write_and_leaves_the_table(small_cluster, disk):
    server = small_cluster.frontend if disk == "catalog" else small_cluster.datanodes[0]
    with Client(small_cluster) as db:
        db.execute("CREATE TABLE t AS SELECT n AS a FROM generate_series(1, 100) n")
    with full_disk(server, largest_file=100), Client(small_cluster) as db:
        for statement in ["INSERT INTO t VALUES (0)", "UPDATE t SET a = 0 WHERE a = 7"]:
            with fails(RESOURCE_EXHAUSTED, str(server.data)):
                db.execute(statement)
        with fails(RESOURCE_EXHAUSTED, str(server.data)):
            db.ingest("t", pa.table({"a": range(5000)}), mode="replace")
        assert db.rows("SELECT count(*), sum(a) FROM t") == [(100, 5050)]
    assert not list(server.data.glob("staging/*"))
    with Client(small_cluster) as db:
        assert db.execute("DELETE FROM t WHERE a > 1") == 99
