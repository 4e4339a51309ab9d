"""Copies keep a table whole while datanodes die, freeze, return, join and leave."""

import contextlib
import shutil
import signal
import time
from collections import Counter

import adbc_driver_manager
import pyarrow as pa
import pytest
from pyarrow import flight

from bench.cluster import Cluster, Server
from tests.damage import DAMAGES
from tests.harness import (
    INVALID_ARGUMENT,
    NOT_FOUND,
    UNAVAILABLE,
    Client,
    eventually,
    fails,
    ranges,
    scratch_client,
)

ROWS = 600
SHARDS = "CLUSTERED BY (a) INTO 6 SHARDS"
RANGES = ranges("a", 200, 400)
ALONE = "WITH (number_of_replicas = 0)"
# Far below the 20 s after which a silent datanode's connections are closed.
SOON_SECONDS = 15


def create(db, table, layout):
    db.execute(f"CREATE TABLE {table} (a INT, b BIGINT) {layout}")
    insert(db, table, 0, ROWS)


def insert(db, table, start, end):
    db.execute(f"INSERT INTO {table} SELECT n, n * 7 FROM generate_series({start}, {end - 1}) n")


def assert_whole(db, table, rows=ROWS):
    assert db.rows(f"SELECT a, b FROM {table} ORDER BY a") == [(n, n * 7) for n in range(rows)]


def holders(db, table):
    """The addresses that hold each cell with files."""
    cells = db.rows(f"""
        SELECT nodes FROM system.partitions WHERE table_name = '{table}' AND files > 0
        ORDER BY index_name, partition_name, shard""")
    return [set(nodes.split(", ")) for (nodes,) in cells]


def has_copies(db, table, copies):
    """Whether each cell is on just so many stores, which all have all of it."""
    readable = f"SELECT min(copies) FROM system.partitions WHERE table_name = '{table}'"
    return {len(cell) for cell in holders(db, table)} == {copies} and db.value(readable) == copies


def node(db, datanode, column):
    return db.value(f"SELECT {column} FROM system.nodes WHERE url = '{datanode.url}'")


def await_up(db, datanodes):
    eventually(lambda: db.count("system.nodes WHERE status = 'up'") == datanodes)


@contextlib.contextmanager
def frozen(datanode):
    datanode.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        datanode.signal(signal.SIGCONT)


@contextlib.contextmanager
def killed(datanode):
    datanode.kill()
    yield
    datanode.start()


@pytest.fixture(scope="module")
def shared(binary, tmp_path_factory):
    """It has no cache, so every query reads its files."""
    directory = tmp_path_factory.mktemp("replicas")
    with Cluster(binary, directory, datanode_args=["--cache", "0"]) as cluster:
        yield cluster


@pytest.fixture
def db(shared):
    """A client of `shared`, with every datanode up whatever the last test did."""
    shared.start()
    with scratch_client(shared) as client:
        await_up(client, 3)
        yield client


@pytest.fixture
def own_db(own_cluster):
    with Client(own_cluster) as client:
        yield client


def test_any_one_datanode_may_be_killed(shared, db):
    layouts = {"sharded": SHARDS, "ranged": RANGES, "spread": "", "everywhere": "REPLICATED"}
    for table, layout in layouts.items():
        create(db, table, layout)
    db.execute("CREATE INDEX by_b ON sharded (b) SPLIT AT VALUES ((1400), (2800))")
    for datanode in shared.datanodes:
        with killed(datanode):
            for table in layouts:
                assert_whole(db, table)
            assert db.count("sharded s JOIN ranged r ON s.b = r.b") == ROWS
            assert db.count("sharded s JOIN everywhere e ON s.a = e.a") == ROWS
            assert db.count("(SELECT b FROM sharded WHERE b > 0 GROUP BY b)") == ROWS - 1


@pytest.mark.parametrize(
    "statement",
    [
        lambda db: db.count("t x JOIN t y ON x.b = y.b"),
        lambda db: db.execute("UPDATE t SET b = a * 7"),
        lambda db: db.execute(f"INSERT INTO empty VALUES {str([(0, 0)] * ROWS)[1:-1]}"),
        lambda db: db.ingest("empty", pa.table({"a": range(ROWS)})),
    ],
    ids=["query", "update", "insert", "ingest"],
)
@pytest.mark.parametrize("fault", [killed, frozen])
def test_a_statement_that_meets_the_fault_goes_to_the_other_copies(shared, db, fault, statement):
    create(db, "t", SHARDS)
    db.execute("CREATE TABLE empty (a INT, b BIGINT) REPLICATED")
    start = time.monotonic()
    with fault(shared.datanodes[1]):
        assert statement(db) == ROWS
        assert time.monotonic() - start < SOON_SECONDS
        assert_whole(db, "t")
    assert db.count("empty") in (0, ROWS)


def test_a_query_that_has_sent_rows_fails_and_repeats_none(shared, db):
    create(db, "t", SHARDS)
    # Each datanode has far more to send than the buffers on the way can hold.
    sql = b"SELECT x.a * 1000 + y.a AS id, repeat(CAST(x.a % 2 AS TEXT), 500) FROM t x, t y"
    ids = []
    with flight.connect(shared.url) as client:
        reader = client.do_get(flight.Ticket(sql))
        ids += reader.read_chunk().data["id"].to_pylist()
        shared.datanodes[0].kill()
        with pytest.raises(flight.FlightUnavailableError):
            ids.extend(n for chunk in reader for n in chunk.data["id"].to_pylist())
    assert len(ids) == len(set(ids))


def test_a_datanode_that_returns_catches_up(shared, db):
    first, second, _ = shared.datanodes
    for table, layout in [("t", SHARDS), ("everywhere", "REPLICATED")]:
        create(db, table, layout)
    homes = holders(db, "t")
    with killed(first):
        for table in ("t", "everywhere"):
            insert(db, table, ROWS, ROWS + 200)
            db.execute(f"DELETE FROM {table} WHERE a >= {ROWS + 100}")
    eventually(lambda: holders(db, "t") == homes and has_copies(db, "everywhere", 3))
    second.kill()
    assert_whole(db, "t", ROWS + 100)
    shared.datanodes[2].kill()
    assert_whole(db, "everywhere", ROWS + 100)


def test_too_few_stores_refuse_a_write_and_name_the_partition(shared, db):
    create(db, "t", RANGES)
    lost = holders(db, "t")[1]
    for datanode in shared.datanodes:
        if datanode.url in lost:
            datanode.kill()
    with fails(UNAVAILABLE, "p1"):
        db.rows("SELECT sum(b) FROM t WHERE a BETWEEN 200 AND 300")
    with fails(UNAVAILABLE, "2 copies"):
        insert(db, "t", ROWS, ROWS + 1)
    shared.start()
    assert_whole(db, "t")


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_copy_is_passed_over_and_rebuilt(shared, db, damage):
    datanode = shared.datanodes[0]
    others = set(datanode.data.glob("files/*.parquet"))
    create(db, "t", SHARDS)
    files = set(datanode.data.glob("files/*.parquet")) - others
    others |= files
    intact = {file.read_bytes() for file in files}
    for file in files:
        damage(file)
    assert_whole(db, "t")
    # Only now are the copies read that were second choice. A query stops at its first fault, so
    # each shard gets its own.
    for other in shared.datanodes[1:]:
        with killed(other):
            for key in range(30):
                with contextlib.suppress(adbc_driver_manager.Error):
                    assert db.value(f"SELECT b FROM t WHERE a = {key}") == key * 7

    def rebuilt():
        return {file.read_bytes() for file in set(datanode.data.glob("files/*.parquet")) - others}

    eventually(lambda: intact <= rebuilt())
    eventually(lambda: has_copies(db, "t", 2))
    shared.datanodes[1].kill()
    assert_whole(db, "t")


def test_copies_that_vanished_while_a_datanode_was_down_are_rebuilt_unasked(shared, db):
    create(db, "t", SHARDS)
    datanode = shared.datanodes[0]
    held = node(db, datanode, "files")
    with killed(datanode):
        for file in datanode.data.glob("files/*.parquet"):
            file.unlink()
    eventually(lambda: len(list(datanode.data.glob("files/*.parquet"))) == held)
    eventually(lambda: node(db, datanode, "damaged_files") == 0)
    shared.datanodes[1].kill()
    assert_whole(db, "t")


def test_alter_sets_the_number_of_copies(shared, db):
    for table, layout in [("t", SHARDS), ("spread", "")]:
        create(db, table, f"{layout} {ALONE}")
    db.execute("CREATE INDEX by_b ON t (b) SPLIT AT VALUES ((2100))")
    spread_copies = "SELECT copies FROM system.partitions WHERE table_name = 'spread'"
    for replicas, copies in [(5, 3), (0, 1), (1, 2)]:
        for table in ("t", "spread"):
            db.execute(f"ALTER TABLE {table} SET (number_of_replicas = {replicas})")
        eventually(lambda n=copies: has_copies(db, "t", n) and db.value(spread_copies) == n)
    with fails(INVALID_ARGUMENT, "number_of_replicas"):
        db.execute("ALTER TABLE t SET (number_of_replicas = -1)")
    shared.datanodes[0].kill()
    assert_whole(db, "t")
    assert_whole(db, "spread")


def test_a_datanode_that_stays_away_is_replaced_by_the_others(binary, tmp_path):
    with (
        Cluster(binary, tmp_path, frontend_args=["--repair-after", "1s"]) as cluster,
        Client(cluster) as db,
    ):
        create(db, "t", SHARDS)
        cluster.datanodes[0].kill()
        eventually(lambda: all(cluster.datanodes[0].url not in cell for cell in holders(db, "t")))
        eventually(lambda: has_copies(db, "t", 2))
        cluster.datanodes[1].kill()
        assert_whole(db, "t")


def test_an_empty_disk_is_not_an_empty_partition(own_cluster, own_db):
    db, datanode = own_db, own_cluster.datanodes[0]
    create(db, "copied", RANGES)
    create(db, "single", f"{RANGES} {ALONE}")
    lost = f"p{holders(db, 'single').index({datanode.url})}"
    old_store = node(db, datanode, "store_id")
    with killed(datanode):
        shutil.rmtree(datanode.data)
    eventually(lambda: db.count("system.nodes") == 4)

    assert_whole(db, "copied")
    with fails(UNAVAILABLE, lost):
        db.count("single WHERE b % 2 = 0")
    eventually(lambda: has_copies(db, "copied", 2))

    losses = db.rows(f"ALTER CLUSTER FORGET DATANODE '{datanode.url}'")
    assert losses == [("single", None, lost, 1, 200)]
    assert db.rows("SELECT store_id FROM system.nodes WHERE state = 'forgotten'") == [(old_store,)]
    assert db.count("single WHERE b >= 0") == ROWS - 200


def test_forgetting_a_store_lists_what_was_lost(own_cluster, own_db):
    db, datanode = own_db, own_cluster.datanodes[0]
    create(db, "copied", SHARDS)
    create(db, "single", f"{RANGES} {ALONE}")
    db.execute("CREATE INDEX by_parity ON single (b) SPLIT AT VALUES ((700), (2100), (3500))")
    forget = f"ALTER CLUSTER FORGET DATANODE '{node(db, datanode, 'store_id')}'"
    with fails(INVALID_ARGUMENT, "DRAIN"):
        db.rows(forget)
    with fails(NOT_FOUND, "system.nodes"):
        db.rows("ALTER CLUSTER FORGET DATANODE 'grpc://127.0.0.1:1'")

    with killed(datanode):
        losses = db.rows(forget)
    assert [(table, rows) for table, index, *_, rows in losses if not index] == [("single", 200)]
    # It is back with all its files, and they count for nothing.
    eventually(lambda: has_copies(db, "copied", 2))
    assert datanode.url not in set.union(*holders(db, "copied"), *holders(db, "single"))
    assert db.count("single WHERE a >= 0") == db.count("single WHERE b >= 0") == ROWS - 200
    assert_whole(db, "copied")
    with fails(INVALID_ARGUMENT, "forgotten"):
        db.execute(forget.replace("FORGET", "RESUME"))


def test_a_drained_datanode_can_be_retired_or_resumed(own_cluster, own_db):
    db, (first, second, third) = own_db, own_cluster.datanodes
    tables = {"copied": SHARDS, "single": f"{RANGES} {ALONE}", "spread": "", "whole": "REPLICATED"}
    for table, layout in tables.items():
        create(db, table, layout)
    homes = holders(db, "single")

    for datanode in (first, second):
        db.execute(f"ALTER CLUSTER DRAIN DATANODE '{datanode.url}'")
        assert (node(db, datanode, "state"), node(db, datanode, "files")) == ("drained", 0)
        datanode.kill()
    with fails(INVALID_ARGUMENT, "no other store"):
        db.execute(f"ALTER CLUSTER DRAIN DATANODE '{third.url}'")
    for table in tables:
        insert(db, table, ROWS, ROWS + 10)
        assert_whole(db, table, ROWS + 10)

    for datanode in (first, second):
        datanode.start()
        db.execute(f"ALTER CLUSTER RESUME DATANODE '{datanode.url}'")
    eventually(lambda: holders(db, "single") == homes and has_copies(db, "copied", 2))
    for table in tables:
        assert_whole(db, table, ROWS + 10)


def test_new_datanodes_take_their_share_and_tables_stay_alike(binary, tmp_path):
    with Cluster(binary, tmp_path, datanodes=1) as cluster, contextlib.ExitStack() as stack:
        with Client(cluster) as db:
            create(db, "old", f"{SHARDS} {ALONE}")
            create(db, "copied", SHARDS)
        for name in ("second", "third"):
            data = tmp_path / name
            datanode = Server([binary, "datanode", "--data", data], data, tmp_path / f"{name}.log")
            cluster.datanodes.append(datanode)
            datanode.start()
            cluster.frontend.command = [*cluster.frontend.command, "--datanode", datanode.url]
        cluster.frontend.kill()
        cluster.frontend.start()
        db = stack.enter_context(Client(cluster))
        await_up(db, 3)
        create(db, "young", f"{SHARDS} {ALONE}")

        def shares():
            assert_whole(db, "old")
            return sorted(Counter(url for cell in holders(db, "old") for url in cell).values())

        eventually(lambda: shares() == [2, 2, 2] and has_copies(db, "copied", 2))
        assert holders(db, "old") == holders(db, "young")
        for other in ("young", "copied"):
            plan = db.explain(f"SELECT count(*) FROM old JOIN {other} USING (a)")
            assert (plan.shuffles, plan.broadcasts) == (0, 0), plan
        cluster.datanodes[0].kill()
        assert_whole(db, "copied")


def add_datanodes(cluster, *directories):
    """Starts a datanode on each, and the frontend again with them too."""
    added = []
    for number, data in enumerate(directories):
        log = cluster.directory / f"added-{number}.log"
        added.append(Server([cluster.binary, "datanode", "--data", data], data, log))
        cluster.datanodes.append(added[-1])
        added[-1].start()
        cluster.frontend.command = [*cluster.frontend.command, "--datanode", added[-1].url]
    cluster.frontend.kill()
    cluster.frontend.start()
    return added


def test_datanodes_on_one_directory_share_it(binary, tmp_path):
    with Cluster(binary, tmp_path, datanodes=1) as cluster:
        first = cluster.datanodes[0]
        add_datanodes(cluster, first.data)
        with Client(cluster) as db:
            await_up(db, 2)
            create(db, "t", SHARDS)
            first.kill()
            assert_whole(db, "t")


def test_a_cloned_directory_is_not_taken_for_a_shared_store(binary, tmp_path):
    with Cluster(binary, tmp_path, 1, ["--cache", "0"]) as cluster:
        original = cluster.datanodes[0]
        with Client(cluster) as db:
            create(db, "t", SHARDS)
        with killed(original):
            shutil.copytree(original.data, tmp_path / "clone")
        (clone,) = add_datanodes(cluster, tmp_path / "clone")
        with Client(cluster) as db:
            eventually((clone.data / "clone-of").exists)
            assert db.rows("SELECT url, status FROM system.nodes") == [(original.url, "up")]
            insert(db, "t", ROWS, 2 * ROWS)
            with killed(original), fails(UNAVAILABLE):
                insert(db, "t", 2 * ROWS, 3 * ROWS)
            clone.kill()
            assert_whole(db, "t", 2 * ROWS)
        with pytest.raises(RuntimeError, match="is a clone"):
            clone.start()


def test_of_two_clones_at_new_addresses_neither_is_used_until_one_stops(binary, tmp_path):
    with Cluster(binary, tmp_path, datanodes=1) as cluster:
        original = cluster.datanodes[0]
        with Client(cluster) as db:
            create(db, "t", SHARDS)
        original.kill()
        copies = [shutil.copytree(original.data, tmp_path / name) for name in ("one", "other")]
        one, _ = add_datanodes(cluster, *copies)
        with Client(cluster) as db:
            with fails(UNAVAILABLE, "separate copies"):
                db.rows("SELECT * FROM t")
            one.kill()
            await_up(db, 1)
            assert_whole(db, "t")


def test_a_frontend_may_start_before_any_datanode(shared, db):
    create(db, "t", SHARDS)
    shared.kill()
    shared.frontend.start()
    with Client(shared) as early:
        with fails(UNAVAILABLE, "shard"):
            early.rows("SELECT * FROM t")
        shared.start()
        assert_whole(early, "t")
