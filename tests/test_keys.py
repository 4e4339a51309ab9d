"""Primary keys, ON CONFLICT and idempotency keys."""

import uuid

import adbc_driver_manager
import pyarrow as pa
import pytest
from pyarrow import flight

from bench.cluster import Cluster
from tests.damage import flip_bit
from tests.harness import ALREADY_EXISTS, DATA_LOSS, INVALID_ARGUMENT, UNIMPLEMENTED, Client, fails
from tests.writing import IDEMPOTENCY_KEY, LAYOUTS, at_once, data_files, keyed

ADD = "ON CONFLICT (id) DO UPDATE SET v = t.v + excluded.v"
ALL = "SELECT id, v FROM t ORDER BY id"


@pytest.fixture(params=LAYOUTS.values(), ids=LAYOUTS)
def any_layout(db, request):
    db.execute(f"CREATE TABLE t (id INT PRIMARY KEY, v INT) {request.param}")


@pytest.fixture
def table(db):
    db.execute("CREATE TABLE t (id INT PRIMARY KEY, v INT)")
    db.execute("INSERT INTO t VALUES (1, 10), (2, 20)")


@pytest.fixture
def key():
    return uuid.uuid4().hex


def as_values(rows):
    return f"VALUES {rows}"


def as_query(rows):
    return f"SELECT * FROM (VALUES {rows}) WHERE true"


each_source = pytest.mark.parametrize("source", [as_values, as_query])


@pytest.mark.usefixtures("any_layout")
def test_every_kind_of_write_is_refused_a_key_twice(db):
    db.execute("INSERT INTO t VALUES (1, 1), (30, 30)")
    for statement, taken in [
        ("INSERT INTO t VALUES (2, 2), (30, 99)", 30),
        ("INSERT INTO t VALUES (2, 2), (2, 99)", 2),
        ("INSERT INTO t SELECT n, 99 FROM generate_series(30, 50) n", 30),
        ("INSERT INTO t SELECT 7, v * 3 FROM t", 7),
        ("UPDATE t SET id = 30 WHERE id = 1", 30),
        ("UPDATE t SET id = 7", 7),
    ]:
        with fails(ALREADY_EXISTS, f"(id) = ({taken})", '"t"'):
            db.execute(statement)
    for ids in [[30], [5, 5], range(30, 5000), [*range(31, 5000), 31]]:
        with fails(ALREADY_EXISTS, "(id)"):
            db.ingest("t", pa.table({"id": ids, "v": [99] * len(ids)}))
    assert db.rows(ALL) == [(1, 1), (30, 30)]


@pytest.mark.parametrize(
    ("type", "first", "same", "other"),
    [
        ("DOUBLE", "0e0", "-0e0", "5e-324"),
        ("DOUBLE", "CAST('NaN' AS DOUBLE)", "-CAST('NaN' AS DOUBLE)", "CAST('inf' AS DOUBLE)"),
        ("DECIMAL(20, 2)", "1.5", "1.501", "1.51"),
        ("BIGINT UNSIGNED", *["18446744073709551615"] * 2, "18446744073709551614"),
        ("TEXT", *["repeat('é', 80) || 'a'"] * 2, "repeat('é', 80) || 'A'"),
        ("BYTEA", "X'ff00'", "X'FF00'", "X'ff'"),
        ("BOOLEAN", "true", "1 < 2", "false"),
        ("TIMESTAMPTZ", "'2024-01-01 01:00:00+01'", "'2024-01-01 00:00:00Z'", "'2024-01-02'"),
    ],
)
def test_keys_are_equal_as_their_values_are(db, type, first, same, other):
    db.execute(f"CREATE TABLE t (n INT, k {type}, PRIMARY KEY (k, n))")
    # Enough rows for a Bloom filter.
    db.execute(f"INSERT INTO t SELECT n, {first} FROM generate_series(1, 2000) n")
    for source in as_values, as_query:
        with fails(ALREADY_EXISTS, "(k, n)"):
            db.execute(f"INSERT INTO t {source(f'(7, {same})')}")
        with fails(ALREADY_EXISTS, "(k, n)"):
            db.execute(f"INSERT INTO t {source(f'(0, {first}), (0, {same})')}")
    assert db.execute(f"INSERT INTO t VALUES (7, {other}), (0, {same})") == 2


@pytest.mark.usefixtures("table")
def test_keys_are_checked_once_the_statement_is_done(db):
    assert db.execute("UPDATE t SET id = 3 - id") == 2
    assert db.execute("UPDATE t SET id = id + 1") == 2
    db.execute("INSERT INTO t VALUES (1, 0)")
    assert db.rows(ALL) == [(1, 0), (2, 20), (3, 10)]


@pytest.mark.parametrize("create", ["CREATE TABLE", "CREATE TABLE IF NOT EXISTS"])
def test_create_table_as_checks_its_key(db, create):
    with fails(ALREADY_EXISTS, "duplicate primary key"):
        db.execute(f"{create} t (PRIMARY KEY (a)) AS SELECT n % 9 a FROM generate_series(0, 9) n")
    assert "t" not in db.tables()


def test_an_insert_reads_no_file_that_cannot_have_its_key(binary, tmp_path):
    with Cluster(binary, tmp_path, 0, ["--cache", "0"]) as cluster, Client(cluster) as db:
        db.execute("CREATE TABLE t (id BIGINT PRIMARY KEY)")
        db.execute("INSERT INTO t SELECT n * 1000 FROM generate_series(1, 2000) n")
        (file,) = data_files(cluster)
        # In the keys, so only a statement that reads those fails.
        flip_bit(file, 100)
        assert db.execute("INSERT INTO t VALUES (1500), (700700)") == 2
        assert db.execute("INSERT INTO t SELECT -n FROM generate_series(1, 5000) n") == 5000
        with fails(DATA_LOSS, file.name):
            db.execute("INSERT INTO t VALUES (2000)")


@each_source
@pytest.mark.usefixtures("table")
def test_do_nothing_keeps_the_first_row_of_each_key(db, source):
    rows = source("(2, 0), (3, 30), (3, 31), (4, 40)")
    assert db.execute(f"INSERT INTO t {rows} ON CONFLICT DO NOTHING") == 2
    assert db.execute(f"INSERT INTO t {rows} ON CONFLICT (id) DO NOTHING") == 0
    assert db.rows(ALL) == [(1, 10), (2, 20), (3, 30), (4, 40)]


@each_source
@pytest.mark.usefixtures("table")
def test_do_update_sees_the_stored_and_the_new_row(db, source):
    assert db.execute(f"INSERT INTO t {source('(2, 5), (3, 5)')} {ADD}") == 2
    assert db.execute(f"INSERT INTO t {source('(1, 1), (2, 1)')} {ADD} WHERE v > 10") == 1
    with fails(ALREADY_EXISTS, "(id) = (1)"):
        db.execute(f"INSERT INTO t {source('(1, 1), (1, 2)')} {ADD}")
    assert db.rows(ALL) == [(1, 10), (2, 26), (3, 5)]


@pytest.mark.parametrize(
    ("statement", "rows"),
    [
        (f"INSERT INTO t VALUES (?, ?) {ADD}", [(1, 1), (3, 2), (3, 4), (1, 8)]),
        (
            "INSERT INTO t VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET v = v + $2",
            [(1, 9), (3, 2), (3, 4)],
        ),
    ],
)
@pytest.mark.usefixtures("table")
def test_rows_of_parameters_are_upserted_in_order(db, statement, rows):
    with db.connection.cursor() as cursor:
        cursor.executemany(statement, rows)
    assert db.rows(ALL) == [(1, 19), (2, 20), (3, 6)]


@pytest.mark.usefixtures("table")
def test_on_conflict_is_about_the_primary_key_alone(db):
    db.execute("CREATE TABLE keyless (id INT, v INT)")
    with fails(INVALID_ARGUMENT, "primary key"):
        db.execute("INSERT INTO keyless VALUES (1, 1) ON CONFLICT (id) DO NOTHING")
    with fails(INVALID_ARGUMENT, "primary key", "(id)"):
        db.execute("INSERT INTO t VALUES (1, 1) ON CONFLICT (v) DO NOTHING")
    with fails(UNIMPLEMENTED, "primary key"):
        db.execute("INSERT INTO t VALUES (1, 1) ON CONFLICT (id) DO UPDATE SET id = 9")


@pytest.mark.usefixtures("any_layout")
def test_of_writers_that_race_for_a_key_one_wins(db, frontends):
    ids = range(0, 60, 10)

    def claim(client, writer):
        source, won = [as_values, as_query][writer // 2], []
        for id in ids:
            try:
                client.execute(f"INSERT INTO t {source(f'({id}, {writer * 25})')}")
                won.append((id, writer * 25))
            except adbc_driver_manager.Error as error:
                if f"({ALREADY_EXISTS};" not in str(error):
                    raise
        return won

    winners = sorted(row for won in at_once(frontends * 2, claim) for row in won)
    assert [id for id, _ in winners] == list(ids)
    assert db.rows(ALL) == winners


@pytest.mark.usefixtures("table")
def test_a_bad_insert_does_not_fail_those_that_share_its_commit(cluster, db):
    def insert(client, writer):
        for n in range(10):
            if writer == 0:
                with fails(ALREADY_EXISTS, "(id) = (1)"):
                    client.execute("INSERT INTO t VALUES (1, 0)")
            else:
                client.execute(f"INSERT INTO t VALUES ({writer * 100 + n}, 0)")

    at_once([cluster] * 4, insert)
    assert db.count("t") == 2 + 30


@pytest.mark.parametrize(
    "statement",
    [
        "INSERT INTO t VALUES (3, 30)",
        "INSERT INTO t SELECT id + 10, v FROM t",
        f"INSERT INTO t VALUES (1, 1) {ADD}",
        "UPDATE t SET v = v + 1",
        "UPDATE t SET v = 0 WHERE id = 9",
        "DELETE FROM t WHERE id > 1",
        "TRUNCATE t",
        "ALTER TABLE t ADD COLUMN extra INT",
        "CREATE OR REPLACE TABLE t AS SELECT id, v + 1 AS v FROM t",
        "UPDATE t SET v = v + 1; UPDATE t SET v = v + 1",
    ],
)
@pytest.mark.usefixtures("table")
def test_a_retry_gets_the_first_count_and_changes_nothing(db, frontends, key, statement):
    with keyed(frontends[0], key) as client:
        count = client.execute(statement)
    db.execute("INSERT INTO t (id, v) VALUES (9, 90)")
    before = db.rows(ALL)
    with keyed(frontends[1], key) as client:
        assert client.execute(statement) == count
    assert db.rows(ALL) == before


@pytest.mark.usefixtures("table")
def test_a_retry_may_overtake_the_first_try(db, frontends, key):
    def increment(client, _):
        for n in range(5):
            client.connection.adbc_connection.set_options(**{IDEMPOTENCY_KEY: f"{key}-{n}"})
            assert client.execute("UPDATE t SET v = v + 1") == 2

    at_once(frontends * 2, increment)
    assert db.rows(ALL) == [(1, 15), (2, 25)]


@pytest.mark.usefixtures("table")
def test_an_idempotency_key_belongs_to_the_first_write_that_succeeds(cluster, db, key):
    with keyed(cluster, key) as client:
        with fails(ALREADY_EXISTS):
            client.execute("INSERT INTO t VALUES (1, 0)")
        client.execute("INSERT INTO t VALUES (?, 0)", (3,))
        with fails(INVALID_ARGUMENT, key, "another statement"):
            client.execute("INSERT INTO t VALUES (?, 0)", (4,))
        assert client.count("t") == 3
    with keyed(cluster, "k" * 201) as client, fails(INVALID_ARGUMENT, "200 bytes"):
        client.execute("DELETE FROM t")


def ingest_with_option(cluster, data, key):
    """Appends to `t`. ADBC cannot send an ingest's options, so this spells the protobuf out."""

    def field(number, content):
        return bytes([number << 3 | 2, len(content), *content])

    fail_if_missing_else_append = field(1, bytes([1 << 3, 2, 2 << 3, 2]))
    option = field(1, b"idempotency_key") + field(2, key.encode())
    # Field 1000 has a tag of two bytes.
    ingest = (
        fail_if_missing_else_append + field(2, b"t") + bytes([0xC2, 0x3E, len(option), *option])
    )
    name = b"type.googleapis.com/arrow.flight.protocol.sql.CommandStatementIngest"
    descriptor = flight.FlightDescriptor.for_command(field(1, name) + field(2, ingest))
    with flight.connect(cluster.url) as client, client.do_put(descriptor, data.schema)[0] as writer:
        writer.write_table(data)


@pytest.mark.parametrize("rows", [3, 5000])
def test_an_ingest_with_an_idempotency_key_is_done_once(cluster, db, key, rows):
    data = pa.table({"id": range(rows)})
    db.execute("CREATE TABLE t (id BIGINT)")
    with keyed(cluster, key) as client:
        assert client.ingest("t", data) == rows
    ingest_with_option(cluster, data, key)
    with keyed(cluster, key) as client, fails(INVALID_ARGUMENT, "idempotency key"):
        client.ingest("t", data.slice(1))
    assert db.count("t") == rows


def test_an_ingest_of_as_many_other_rows_is_not_taken_for_a_retry(cluster, db, key):
    db.execute("CREATE TABLE t (id BIGINT)")
    ingest_with_option(cluster, pa.table({"id": [1, 2]}), key)
    ingest_with_option(cluster, pa.table({"id": pa.chunked_array([[1], [2]])}), key)
    with keyed(cluster, key) as client, fails(INVALID_ARGUMENT, "other rows"):
        client.ingest("t", pa.table({"id": [3, 4]}))
    assert db.count("t") == 2


def test_a_retried_script_skips_what_did_nothing_the_first_time(cluster, db, key):
    script = "DROP TABLE IF EXISTS t; CREATE TABLE t (id INT); INSERT INTO t VALUES (1)"
    for _ in range(2):
        with keyed(cluster, key) as client:
            assert client.execute(script) == 1
        assert db.count("t") == 1
