"""The commands `demo` and `standalone`."""

import os
import subprocess

from bench.cluster import Cluster
from tests.commands import assert_refused, assert_succeeded
from tests.harness import Client, Plan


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
