"""The cache stays within its size, and results stream."""

import sys
import time

import pyarrow.compute as pc
import pytest

from bench.cluster import Cluster
from tests.harness import MIB, Client, datanode_status, ranges


@pytest.mark.parametrize("capacity", [0, 64 << 10, 64 * MIB])
def test_the_cache_is_bounded_and_changes_no_answer(binary, tmp_path, capacity):
    count = 60000
    series = f"generate_series(0, {count - 1}) n"
    expected = [
        (g, count // 3, sum(n * n for n in range(g, count, 3)), f"row {9999 - (-g) % 3}")
        for g in range(3)
    ]
    with (
        Cluster(binary, tmp_path, datanode_args=["--cache", str(capacity)]) as cluster,
        Client(cluster) as db,
    ):
        db.execute(f"CREATE TABLE t (a INT, b BIGINT, s TEXT) {ranges('a', 20000, 40000)}")
        db.execute(f"INSERT INTO t SELECT n, n * n, concat('row ', n) FROM {series}")
        for _ in range(2):
            rows = db.rows("SELECT a % 3, count(*), sum(b), max(s) FROM t GROUP BY 1 ORDER BY 1")
            assert rows == expected
        statuses = [datanode_status(datanode) for datanode in cluster.datanodes]
    for status in statuses:
        assert status["cache_bytes"] <= status["cache_capacity"] == capacity
        assert status["cache_bytes"] > 0 or capacity < MIB


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
def test_a_skewed_shuffle_with_a_slow_reader_ends_in_bounded_memory(own_cluster):
    count, width = 200_000, 2000
    series = f"generate_series(1, {count}) n"
    query = f"SELECT f.id, repeat(d.tag, {width}) AS pad FROM facts f JOIN dims d ON f.k = d.k"
    servers = [own_cluster.frontend, *own_cluster.datanodes]
    with Client(own_cluster) as db, db.connection.cursor() as cursor:
        db.execute("CREATE TABLE facts (id BIGINT, k BIGINT) CLUSTERED BY (id) INTO 3 SHARDS")
        db.execute(
            "CREATE TABLE dims (id BIGINT, k BIGINT, tag TEXT) CLUSTERED BY (id) INTO 3 SHARDS"
        )
        # Nine rows in ten have the key 1.
        db.execute(
            f"INSERT INTO facts SELECT n, CASE n % 10 WHEN 0 THEN n ELSE 1 END FROM {series}"
        )
        db.execute(f"INSERT INTO dims SELECT -n, n, chr(97 + n % 26) FROM {series}")
        assert db.explain(query).shuffles > 0
        before = [server.peak_memory() for server in servers]

        cursor.execute(query)
        rows = id_sum = 0
        for number, batch in enumerate(cursor.fetch_record_batch()):
            # Long enough for every buffer on the way to fill.
            time.sleep(3 if number == 0 else 0.005)
            rows += batch.num_rows
            id_sum += pc.sum(batch["id"], min_count=0).as_py()

    assert (rows, id_sum) == (count, count * (count + 1) // 2)
    growth = [server.peak_memory() - peak for server, peak in zip(servers, before, strict=True)]
    assert max(growth) < count * width // 2
