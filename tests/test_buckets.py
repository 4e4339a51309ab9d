"""The catalog, the data, mounts and backups on a real S3 server."""

import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import adbc_driver_manager
import pyarrow as pa
import pytest
from pyarrow import parquet

from bench.cluster import Cluster, Server
from tests.harness import DATA_LOSS, Client, datanode_status, eventually, fails
from tests.services import free_address, s3_server, start_up_error

ROWS = 20_000
TOTALS = [(ROWS, ROWS * (ROWS + 1) // 2)]


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as s3:
        yield s3


@pytest.fixture
def bucket(s3):
    return s3.new_bucket()


@pytest.fixture
def start(s3, binary, tmp_path):
    servers = []

    def start(*args, **variables):
        log = tmp_path / f"{args[0]}-{len(servers)}.log"
        servers.append(Server([binary, *args], tmp_path, log, variables))
        servers[-1].start()
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


class Relay(BaseHTTPRequestHandler):
    """Passes requests on to the S3 server, and notes the reads of Parquet files."""

    def relay(self):
        proxy, body = self.server, self.rfile.read(int(self.headers["Content-Length"] or 0))
        if self.command == "HEAD" and proxy.refuses_heads:
            self.send_error(403)
            return
        if self.command == "PUT" and proxy.conflicts(self.path):
            self.send_error(409)
            return
        is_data = self.command == "GET" and self.path.endswith(".parquet")
        with (
            proxy.reading() if is_data else contextlib.nullcontext(),
            contextlib.closing(http.client.HTTPConnection(proxy.target)) as connection,
        ):
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            content = response.read()
        if is_data:
            proxy.reads.append((self.headers["Range"], len(content)))
        overwrite = proxy.overwrites and response.status == 412
        self.send_response_only(200 if overwrite else response.status)
        for name, value in [*response.getheaders(), *[("ETag", '"0"')] * overwrite]:
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), Relay)
        self.target, self.url = target, f"http://127.0.0.1:{self.server_port}"
        self.overwrites = self.refuses_heads = False
        self.conflicts = lambda _path: False
        self.reads, self.open_reads = [], []
        self.overlapped = threading.Event()

    @contextlib.contextmanager
    def reading(self):
        """Holds a read back for a while, so that any that is sent beside it is seen to be."""
        self.open_reads.append(None)
        if len(self.open_reads) > 1:
            self.overlapped.set()
        self.overlapped.wait(0.5)
        yield
        self.open_reads.pop()

    def forget(self):
        self.reads.clear()
        self.overlapped.clear()


@pytest.fixture
def proxy(s3):
    with Proxy(s3.address) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.05]).start()
        yield proxy
        proxy.shutdown()


def fill(db, layout="CLUSTERED BY (n) INTO 6 SHARDS"):
    db.execute(f"CREATE TABLE t (n BIGINT, m BIGINT, padding TEXT) {layout}")
    db.execute(f"INSERT INTO t SELECT n, -n, md5(n::text) FROM generate_series(1, {ROWS}) n")


def totals(db):
    return db.rows("SELECT count(*), sum(n) FROM t")


def test_all_state_is_in_the_bucket(start, bucket):
    first = start("standalone", "--data", f"s3://{bucket}/a b/")
    with Client(first) as db:
        fill(db)
        db.execute("INSERT INTO t VALUES (0, 0, 'gone')")
        db.execute("DELETE FROM t WHERE n = 0")
    first.kill()
    with Client(start("standalone", "--data", f"s3://{bucket}/a b")) as db:
        assert totals(db) == TOTALS


def test_datanodes_come_and_go_and_no_data_moves(start, s3, bucket):
    one, two, late = (start("datanode", "--data", f"s3://{bucket}/data") for _ in range(3))
    late.kill()
    urls = ",".join(node.url for node in (one, two, late))
    frontend = start("frontend", "--catalog", f"s3://{bucket}/catalog", "--datanode", urls)
    with Client(frontend) as db:
        fill(db, "CLUSTERED BY (n) INTO 24 SHARDS")
        files = s3.sizes(f"{bucket}/data/files")
        assert sum(files.values()) == db.value("SELECT sum(bytes) FROM system.partitions")

        late.start()
        eventually(lambda: db.count("system.nodes WHERE status = 'up'") == 3)
        assert totals(db) == TOTALS
        assert datanode_status(late)["cache_bytes"] > 0

        one.kill()
        two.kill()
        assert totals(db) == TOTALS
        assert db.rows("SELECT DISTINCT copies, wanted_copies FROM system.partitions") == [(1, 1)]
        assert s3.sizes(f"{bucket}/data/files") == files
        assert db.execute("INSERT INTO t VALUES (0, 0, '')") == 1


def test_frontends_that_race_on_a_bucket_lose_no_commit(start, bucket):
    datanode = start("datanode", "--data", f"s3://{bucket}/data")
    command = ["frontend", "--catalog", f"s3://{bucket}/catalog", "--datanode", datanode.url]
    with Client(start(*command)) as one, Client(start(*command)) as other:
        one.execute("CREATE TABLE t (n INT)")
        seen = []

        def write(db, numbers):
            for n in numbers:
                db.execute(f"INSERT INTO t VALUES ({n})")
                seen.append(db.count(f"t WHERE n = {n}"))

        thread = threading.Thread(target=write, args=[other, range(10)])
        thread.start()
        write(one, range(10, 20))
        thread.join()
        assert seen == [1] * 20
        assert totals(one) == totals(other) == [(20, 190)]


@pytest.mark.parametrize(
    ("layout", "sql"),
    [
        ("CLUSTERED BY (n) INTO 6 SHARDS", "SELECT sum(n) FROM t"),
        ("", "SELECT sum(n + m) FROM t"),
    ],
    ids=["files", "columns"],
)
def test_a_cold_scan_fetches_only_its_ranges_and_in_parallel(start, s3, bucket, proxy, layout, sql):
    # One thread, so that what overlaps is the waiting and not the computing.
    args = ["--data", f"s3://{bucket}", "--threads", "1"]
    server = start("standalone", *args, AWS_ENDPOINT=proxy.url)
    with Client(server) as db:
        fill(db, layout)
        expected = db.rows(sql)
    server.kill()
    server.start()
    proxy.forget()
    with Client(server) as db:
        assert db.rows(sql) == expected
        assert all(byte_range for byte_range, _ in proxy.reads)
        stored = sum(s3.sizes(f"{bucket}/files").values())
        assert 0 < sum(size for _, size in proxy.reads) < stored / 3
        assert proxy.overlapped.is_set(), proxy.reads

        proxy.forget()
        assert db.rows(sql) == expected
        assert proxy.reads == []


def test_a_missing_object_is_an_error_and_no_partial_answer(start, s3, bucket):
    server = start("standalone", "--data", f"s3://{bucket}")
    with Client(server) as db:
        fill(db)
    server.kill()
    lost = min(s3.sizes(f"{bucket}/files"))
    s3.client.delete_file(lost)
    server.start()
    with Client(server) as db, fails(DATA_LOSS, lost):
        totals(db)


def test_files_of_a_dropped_table_are_deleted(start, s3, bucket):
    with Client(start("standalone", "--data", f"s3://{bucket}", "--grace", "1s")) as db:
        db.execute("CREATE TABLE t (n INT)")
        db.execute("INSERT INTO t VALUES (1)")
        db.execute("DROP TABLE t")
        eventually(lambda: not any(name.endswith(".parquet") for name in s3.sizes(bucket)))


def test_a_mount_on_a_bucket(start, s3, bucket, proxy, tmp_path):
    def put(day, numbers):
        table = pa.table({"n": numbers, "padding": [f"{n**5:040}" for n in numbers]})
        path = f"{bucket}/lake/t/day={day}/part 0.parquet"
        parquet.write_table(table, path, filesystem=s3.client, compression="none")

    put(1, range(1, ROWS + 1))
    args = ["--data", tmp_path / "data", "--mount", f"lake=s3://{bucket}/lake"]
    with Client(start("standalone", *args, AWS_ENDPOINT=proxy.url)) as db:
        db.execute("CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION 'lake/t/'")
        proxy.forget()  # That read a sample of every column, for statistics.
        assert totals(db) == TOTALS
        assert 0 < sum(size for _, size in proxy.reads) < sum(s3.sizes(bucket).values()) / 2

        put(1, [5])
        put(2, [6, 7])
        db.execute("REFRESH TABLE t")
        assert db.rows("SELECT sum(n) FROM t GROUP BY day ORDER BY day") == [(5,), (13,)]


def test_an_object_that_cannot_be_read_is_not_taken_for_gone(start, s3, bucket, proxy, tmp_path):
    parquet.write_table(pa.table({"n": [1, 2]}), f"{bucket}/lake/t.parquet", filesystem=s3.client)
    args = ["--data", tmp_path / "data", "--mount", f"lake=s3://{bucket}/lake"]
    with Client(start("standalone", *args, AWS_ENDPOINT=proxy.url)) as db:
        db.execute("CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION 'lake/t.parquet'")
        proxy.refuses_heads = True
        with pytest.raises(adbc_driver_manager.Error, match=r"t\.parquet"):
            db.execute("REFRESH TABLE t")
        proxy.refuses_heads = False
        assert db.count("t") == 2


def test_a_backup_to_a_bucket_and_back(binary, s3, bucket, tmp_path):
    location = f"s3://{bucket}/backup"
    with Cluster(binary, tmp_path / "old", datanodes=0) as old, Client(old) as db:
        fill(db)
        for _ in range(2):
            backup = old.run("backup", location, "--keep", "1")
            assert backup.returncode == 0, backup.stderr
        assert "0 were copied" in backup.stdout
        assert len(s3.sizes(f"{bucket}/backup/snapshots")) == 1
    with Cluster(binary, tmp_path / "new", datanodes=0) as new, Client(new) as db:
        assert "no backup" in new.run("restore", f"s3://{bucket}/elsewhere").stderr
        restore = new.run("restore", location)
        assert restore.returncode == 0, restore.stderr
        assert totals(db) == TOTALS


def test_a_write_that_meets_a_conflict_is_made_again(start, s3, bucket, proxy):
    refused = set()

    def first_try(path):
        is_first = path not in refused
        refused.add(path)
        return is_first

    proxy.conflicts = first_try
    server = start("standalone", "--data", f"s3://{bucket}", AWS_ENDPOINT=proxy.url)
    with Client(server) as db:
        fill(db)
    server.kill()
    assert any("/seen/" in name for name in s3.sizes(bucket))
    with Client(start("standalone", "--data", f"s3://{bucket}")) as db:
        assert totals(db) == TOTALS


def test_a_conflict_is_not_taken_for_a_file_that_is_backed_up(
    binary, s3, bucket, proxy, tmp_path, monkeypatch
):
    monkeypatch.setenv("AWS_ENDPOINT", proxy.url)
    proxy.conflicts = lambda path: path.endswith(".parquet")
    with Cluster(binary, tmp_path, datanodes=0) as cluster, Client(cluster) as db:
        fill(db)
        backup = cluster.run("backup", f"s3://{bucket}/backup")
    assert backup.returncode != 0
    assert "conflict" in backup.stderr
    assert not any("/snapshots/" in name for name in s3.sizes(bucket))


@pytest.mark.parametrize("setting", ["data", "catalog", "mount"])
@pytest.mark.parametrize(
    ("variable", "cause"),
    [
        ("AWS_SECRET_ACCESS_KEY", "SignatureDoesNotMatch"),
        ("AWS_ACCESS_KEY_ID", "InvalidAccessKeyId"),
        (None, "NoSuchBucket"),
    ],
)
def test_a_bucket_that_refuses_stops_start_up(binary, s3, tmp_path, setting, variable, cause):
    url = f"s3://{s3.new_bucket() if variable else 'absent'}/x"
    args = {
        "data": ["datanode", "--data", url],
        "catalog": ["frontend", "--catalog", url, "--datanode", f"grpc://{free_address()}"],
        "mount": ["datanode", "--data", tmp_path, "--mount", f"lake={url}"],
    }[setting]
    line = start_up_error(binary, *args, **({variable: "mistaken"} if variable else {}))
    assert url in line
    assert cause in line
    assert s3.secret not in line


def test_an_unreachable_bucket_stops_start_up(binary, bucket):
    endpoint = f"http://{free_address()}"
    line = start_up_error(binary, "datanode", "--data", f"s3://{bucket}", AWS_ENDPOINT=endpoint)
    assert bucket in line
    assert "refused" in line


def test_plain_http_must_be_allowed(binary, bucket):
    line = start_up_error(binary, "datanode", "--data", f"s3://{bucket}", AWS_ALLOW_HTTP="false")
    assert "AWS_ALLOW_HTTP" in line


def test_a_server_that_ignores_create_if_absent_is_refused(binary, bucket, proxy):
    proxy.overwrites = True
    line = start_up_error(binary, "datanode", "--data", f"s3://{bucket}", AWS_ENDPOINT=proxy.url)
    assert "If-None-Match" in line
