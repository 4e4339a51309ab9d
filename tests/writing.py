"""What the tests of changing tables share: layouts, concurrent clients, and files on disk."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from tests.harness import Client, eventually, ranges

IDEMPOTENCY_KEY = "adbc.flight.sql.rpc.call_header.wingmate-idempotency-key"

# For a table with the integer columns `id`, its primary key, and `v`.
LAYOUTS = {
    "no layout": "",
    "ranges of the key": ranges("id", 20, 40),
    "ranges of another column": ranges("v", 20, 40),
    "shards of the key": "CLUSTERED INTO 3 SHARDS",
    "periods and shards of another column": (
        "PARTITION BY RANGE (v) EVERY (50) CLUSTERED BY (v) INTO 2 SHARDS"
    ),
    "replicated": "REPLICATED ORDER BY (v DESC)",
}


@contextlib.contextmanager
def second_frontend(cluster):
    frontend = cluster.add_frontend()
    try:
        yield frontend
    finally:
        frontend.kill()


def at_once(servers, work):
    """Calls `work(client, number)` for all servers at once, and returns the results."""

    def run(client, number):
        with client:
            return work(client, number)

    clients = [Client(server) for server in servers]
    with ThreadPoolExecutor(len(clients)) as pool:
        return list(pool.map(run, clients, range(len(clients))))


@contextlib.contextmanager
def keyed(server, key):
    """A client whose every call carries an idempotency key."""
    with Client(server, db_kwargs={IDEMPOTENCY_KEY: key}) as client:
        yield client


@contextlib.contextmanager
def paused_ingest(cluster, table, data):
    """An ingest that has begun on entering the context, and commits on leaving it."""
    resume = threading.Event()

    def batches():
        yield from data.to_batches()
        resume.wait()

    running = "SELECT 1 FROM system.queries WHERE sql LIKE 'ingest%' AND state = 'running'"
    with Client(cluster) as writer, Client(cluster) as watcher, ThreadPoolExecutor(1) as pool:
        stream = pa.RecordBatchReader.from_batches(data.schema, batches())
        ingest = pool.submit(writer.ingest, table, stream)
        try:
            eventually(lambda: ingest.done() or watcher.rows(running))
            yield
        finally:
            resume.set()
        ingest.result()


def partitions(db, table):
    """The number of rows in each of a table's partitions, by name."""
    return dict(
        db.rows(
            "SELECT partition_name, sum(rows) FROM system.partitions"
            f" WHERE table_name = '{table}' AND index_name IS NULL GROUP BY partition_name"
        )
    )


def file_count(db, table):
    """The files that the catalog names, those of indexes included."""
    return db.value(f"SELECT sum(files) FROM system.partitions WHERE table_name = '{table}'")


def data_files(cluster):
    """The copies that lie in the cluster's stores."""
    stores = cluster.datanodes or [cluster.frontend]
    return {file for store in stores for file in store.data.glob("files/*.parquet")}
