"""Work beyond `--memory` spills or fails alone; statements queue, time out and can be stopped."""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from pyarrow import flight

from bench.cluster import Cluster
from tests.harness import (
    NOT_FOUND,
    RESOURCE_EXHAUSTED,
    Client,
    datanode_status,
    eventually,
    fails,
    ranges,
)

KEYS = 80_000
JOINED_ROWS = 10_000
# Both would run for hours. The first has no row to send until then, and shuffles.
BUSY = """SELECT sum(x.n * y.n % (z.n + 1)) FROM numbers x JOIN numbers w ON x.m = w.m,
          numbers y, numbers z"""
FLOOD = "SELECT x.n, y.n AS y, z.n AS z FROM numbers x, numbers y, numbers z"
# It runs on the frontend alone, and counts as long.
ENDLESS = "SELECT * FROM generate_series(1, 1000000000000)"
# The product's promise is one second; this leaves room for a slow machine.
FREED_SECONDS = 10


def create_join_sides(db):
    """Keys repeat, are NULL or lack a partner on each side. `pad` makes the rows wide."""
    for table, step, zero in [("lefts", 2, "0.0"), ("rights", 3, "-0.0")]:
        db.execute(f"""
            CREATE TABLE {table} (id INT, k BIGINT, s TEXT, f DOUBLE, pad TEXT)
              CLUSTERED BY (id) INTO 3 SHARDS;
            INSERT INTO {table} SELECT
              n, nullif(n / 2 * {step} % 5000, 6), nullif(chr(97 + n % 3), 'a'),
              CASE n % 1000 WHEN 0 THEN 'NaN'::DOUBLE WHEN 1 THEN '{zero}'::DOUBLE
                ELSE n * {step} END,
              repeat(md5(CAST(n % 50 AS TEXT)), 128) FROM generate_series(1, {JOINED_ROWS}) n""")


def statuses(cluster):
    return map(datanode_status, cluster.datanodes)


def is_idle(cluster):
    return all(status["tasks"] == status["memory_bytes"] == 0 for status in statuses(cluster))


def statement_ids(db, state):
    others = "sql NOT LIKE '%system.queries%'"
    rows = db.rows(f"SELECT id FROM system.queries WHERE state = '{state}' AND {others}")
    return [id for (id,) in rows]


@contextlib.contextmanager
def unread(cluster, sql):
    """A query that has begun, and whose rows nobody reads."""
    with flight.connect(cluster.url) as client:
        reader = client.do_get(flight.Ticket(sql.encode()))
        try:
            yield reader
        finally:
            reader.cancel()


@pytest.fixture(scope="module")
def tight(binary, tmp_path_factory):
    memory = ["--memory", "32MiB"]
    with Cluster(
        binary,
        tmp_path_factory.mktemp("tight"),
        datanode_args=[*memory, "--threads", "2"],
        frontend_args=memory,
    ) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def tight_db(tight):
    with Client(tight) as db:
        db.execute(f"""
            CREATE TABLE wide (id BIGINT, key TEXT) CLUSTERED BY (id) INTO 3 SHARDS
              WITH (number_of_replicas = 0);
            INSERT INTO wide SELECT n, repeat(md5(CAST(n / 2 AS TEXT)), 8)
              FROM generate_series(0, {2 * KEYS - 1}) n""")
        create_join_sides(db)
        yield db


@pytest.fixture(scope="module")
def roomy_db(module_db):
    create_join_sides(module_db)
    return module_db


@pytest.fixture
def numbers_db(own_cluster):
    """Work that did not stop would hold up every later test of a shared cluster."""
    with Client(own_cluster) as db:
        db.execute("CREATE TABLE numbers (n BIGINT, m BIGINT) CLUSTERED BY (n) INTO 3 SHARDS")
        db.execute("INSERT INTO numbers SELECT n, -n FROM generate_series(1, 3000) n")
        yield db


@pytest.fixture(scope="module")
def narrow(binary, tmp_path_factory):
    """It runs one long query at a time, and lets one more wait."""
    settings = ["--max-queries", "1", "--max-queued", "1"]
    with Cluster(binary, tmp_path_factory.mktemp("narrow"), 0, frontend_args=settings) as cluster:
        yield cluster


@pytest.mark.parametrize(
    ("sql", "answer"),
    [
        (
            """SELECT count(*), min(n), max(n), sum(id), min(length(key))
               FROM (SELECT key, count(*) AS n, min(id) AS id FROM wide GROUP BY key)""",
            (KEYS, 2, 2, KEYS * (KEYS - 1), 256),
        ),
        ("SELECT count(DISTINCT key) FROM wide", (KEYS,)),
        ("SELECT count(*) FROM (SELECT key FROM wide UNION SELECT key FROM wide)", (KEYS,)),
        ("SELECT count(*) FROM wide a JOIN wide b ON a.key = b.key", (4 * KEYS,)),
    ],
    ids=["groups", "distinct", "union", "join"],
)
def test_more_keys_than_fit_in_memory(tight, tight_db, sql, answer):
    assert tight_db.rows(sql) == [answer]
    eventually(lambda: is_idle(tight))


def test_a_sort_larger_than_memory(tight_db):
    rows = tight_db.rows("SELECT key, id FROM wide ORDER BY key, id")
    assert rows == sorted(rows)
    assert sorted(id for _, id in rows) == list(range(2 * KEYS))
    deep = f"SELECT key, id FROM wide ORDER BY key, id LIMIT 3 OFFSET {KEYS}"
    assert tight_db.rows(deep) == rows[KEYS : KEYS + 3]


# The planner takes `pad` to be as long as it is stored, so few rows make a join too large.
SIDES = """WITH l AS (SELECT id, k, s, f, left(pad, 8) AS pad FROM lefts),
                r AS (SELECT id, k, s, f, left(pad, 8) AS pad FROM rights)"""
BOTH = "SELECT l.id, r.id, l.pad < r.pad FROM l"
PARTNER = "SELECT 1 FROM r WHERE r.k = l.k AND r.pad < l.pad"


@pytest.mark.parametrize(
    "sql",
    [
        *(f"{BOTH} {kind} JOIN r ON l.k = r.k" for kind in ("INNER", "LEFT", "RIGHT", "FULL")),
        *(f"{BOTH} {kind} JOIN r ON l.k = r.k AND l.id < r.id" for kind in ("LEFT", "FULL")),
        f"{BOTH} RIGHT JOIN r ON l.k = r.k AND l.s = r.s AND l.pad < r.pad",
        f"{BOTH} JOIN r ON l.k IS NOT DISTINCT FROM r.k",
        f"{BOTH} JOIN r ON l.id = r.k + 1",
        f"{BOTH} FULL JOIN r ON l.id = r.id",
        f"{BOTH} JOIN r ON l.f = r.f",
        f"SELECT id FROM l WHERE EXISTS ({PARTNER})",
        f"SELECT id FROM l WHERE NOT EXISTS ({PARTNER})",
        f"SELECT id FROM l WHERE id % 5 = 0 OR EXISTS ({PARTNER})",
        "SELECT r.id FROM l RIGHT SEMI JOIN r ON l.k = r.k AND l.pad < r.pad",
        "SELECT r.id FROM l RIGHT ANTI JOIN r ON l.k = r.k AND l.pad < r.pad",
    ],
)
def test_a_join_by_sorting_gives_the_answer_of_a_hash_join(tight_db, roomy_db, sql):
    sql = f"{SIDES} {sql}"
    assert "merge join" in tight_db.explain(sql).text.lower()
    assert "merge join" not in roomy_db.explain(sql).text.lower()
    assert sorted(tight_db.rows(sql), key=repr) == sorted(roomy_db.rows(sql), key=repr)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT array_agg(concat(key, key, id)) FROM wide",
        "SELECT count(*) FROM wide a JOIN wide b ON a.key < b.key",
        "SELECT max(key), max(total) FROM (SELECT key, sum(id) OVER () AS total FROM wide)",
    ],
)
def test_what_cannot_spill_fails_alone(tight, tight_db, sql):
    with fails(RESOURCE_EXHAUSTED, "--memory"):
        tight_db.rows(sql)
    assert tight_db.value("SELECT max(id) FROM wide WHERE id % 2 = 0") == 2 * KEYS - 2
    eventually(lambda: is_idle(tight))


def test_a_full_queue_refuses_long_queries_and_lets_the_rest_pass(narrow):
    long = "SELECT count(*) FROM generate_series(1, 10)"
    with Client(narrow) as db, Client(narrow) as other, ThreadPoolExecutor() as pool:
        db.execute("CREATE TABLE t (a INT)")
        with unread(narrow, ENDLESS):
            waiting = pool.submit(other.value, long)
            eventually(lambda: statement_ids(db, "queued"))
            with fails(RESOURCE_EXHAUSTED, "--max-queued"):
                db.rows(long)
            db.execute("INSERT INTO t VALUES (1), (2)")
            assert db.value("SELECT sum(a) FROM t WHERE a % 2 = 0") == 2
            assert not waiting.done()
        assert waiting.result() == 10


def test_a_statement_can_be_cancelled_in_the_queue(narrow):
    with (
        Client(narrow) as db,
        Client(narrow) as other,
        ThreadPoolExecutor() as pool,
        unread(narrow, ENDLESS),
    ):
        for _ in range(2):  # Its place in the queue is free again.
            waiting = pool.submit(other.rows, ENDLESS)
            (query,) = eventually(lambda: statement_ids(db, "queued"))
            db.execute(f"CANCEL QUERY '{query}'")
            with fails("Canceled"):
                waiting.result()
        with fails(NOT_FOUND, query):
            db.execute(f"CANCEL QUERY '{query}'")


@pytest.mark.parametrize(
    "sql",
    [BUSY, FLOOD, f"CREATE TABLE never AS {BUSY}", f"EXPLAIN ANALYZE {BUSY}"],
    ids=["busy", "unread", "write", "explain"],
)
@pytest.mark.parametrize("how", ["cancelled", "dropped"])
def test_a_stopped_statement_frees_every_datanode(own_cluster, numbers_db, sql, how):
    program = """if True:
        import sys
        from pyarrow import flight
        reader = flight.connect(sys.argv[1]).do_get(flight.Ticket(sys.argv[2].encode()))
        sys.stdin.read()"""
    command = [sys.executable, "-c", program, own_cluster.url, sql]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as client:
        try:
            eventually(lambda: sum(status["tasks"] > 0 for status in statuses(own_cluster)) > 1)
            (query,) = statement_ids(numbers_db, "running")
            if how == "cancelled":
                numbers_db.execute(f"CANCEL QUERY '{query}'")
            else:
                client.kill()
            eventually(lambda: is_idle(own_cluster), FREED_SECONDS)
        finally:
            client.kill()
    eventually(lambda: query in statement_ids(numbers_db, "cancelled"))
    assert "never" not in numbers_db.tables()


def test_the_deadline_of_a_client_frees_every_datanode(own_cluster, numbers_db):
    with flight.connect(own_cluster.url) as client:
        with pytest.raises((flight.FlightTimedOutError, flight.FlightCancelledError)):
            client.do_get(flight.Ticket(BUSY.encode()), flight.FlightCallOptions(timeout=1))
        eventually(lambda: is_idle(own_cluster), FREED_SECONDS)


@pytest.mark.usefixtures("numbers_db")
def test_the_deadline_of_the_server_ends_a_query_even_if_nobody_reads(own_cluster):
    own_cluster.frontend.command = [*own_cluster.frontend.command, "--query-timeout", "2s"]
    own_cluster.frontend.kill()
    own_cluster.frontend.start()
    with Client(own_cluster) as db, unread(own_cluster, FLOOD) as reader:
        with fails("DeadlineExceeded", "--query-timeout"):
            db.rows(BUSY)
        eventually(lambda: is_idle(own_cluster), FREED_SECONDS)
        with pytest.raises(flight.FlightTimedOutError):
            reader.read_all()


def test_an_in_list_of_twenty_thousand_values(roomy_db):
    values = ", ".join(str(2 * n) for n in range(20_000))
    assert roomy_db.count(f"lefts WHERE id IN ({values})") == JOINED_ROWS // 2


def test_an_insert_of_ten_megabytes(db):
    db.execute("CREATE TABLE notes (id INT, note TEXT) CLUSTERED BY (id) INTO 3 SHARDS")
    rows = ", ".join(f"({n}, '{n:01000}')" for n in range(10_000))
    db.execute(f"INSERT INTO notes VALUES {rows}")
    assert db.count("notes WHERE CAST(note AS INT) = id") == 10_000


def test_ten_thousand_partitions(db):
    db.execute(f"CREATE TABLE fine (a INT) {ranges('a', *range(1, 10_000))}")
    db.execute("INSERT INTO fine SELECT n * 500 FROM generate_series(0, 20) n")
    assert db.value("SELECT sum(a) FROM fine") == 500 * sum(range(21))
    assert db.explain("SELECT * FROM fine WHERE a = 5000").partitions == (1, 10_000)


def test_a_hundred_levels_of_nesting(db):
    assert db.value("SELECT " + "(" * 100 + "0" + " + 1)" * 100) == 100


@pytest.mark.parametrize(
    "sql",
    [
        pytest.param("SELECT " + "+".join(["1"] * 200_000), id="additions"),
        pytest.param("SELECT " + "+".join(["1"] * 501), id="terms"),
        pytest.param("SELECT " + "(" * 100_000 + "1" + ")" * 100_000, id="parentheses"),
        pytest.param("SELECT " + "[1, " * 100_000 + "1" + "]" * 100_000, id="brackets"),
        pytest.param("SELECT " + "||".join(["[1, 2]"] * 30_000), id="arrays"),
        pytest.param(" UNION ALL ".join(["SELECT 1, 1"] * 30_000), id="unions"),
        pytest.param("SELECT '" + "x" * (32 << 20) + "'", id="bytes"),
        pytest.param("CREATE TABLE u (a INT) CLUSTERED BY (a) INTO 100001 SHARDS", id="cells"),
    ],
)
def test_a_statement_beyond_a_limit_is_refused(narrow, sql):
    options = flight.FlightCallOptions(timeout=30)
    with flight.connect(narrow.url) as client, pytest.raises(ValueError, match="invalid argument"):
        client.do_get(flight.Ticket(sql.encode()), options)
    with Client(narrow) as db:
        assert db.value("SELECT 1") == 1
