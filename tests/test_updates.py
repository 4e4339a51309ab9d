"""UPDATE, DELETE, TRUNCATE and CREATE TABLE AS."""

import adbc_driver_manager
import pytest

from tests.harness import ALREADY_EXISTS, INVALID_ARGUMENT, UNIMPLEMENTED, fails, ranges
from tests.random_changes import Comparison
from tests.writing import LAYOUTS, at_once, data_files, partitions

pytestmark = pytest.mark.usefixtures("events")


def test_statements_report_their_row_counts(db):
    assert db.execute("UPDATE events SET others = upper(others) WHERE a % 10 = 1") == 3
    assert db.execute("UPDATE events SET others = 'none' WHERE a < 0") == 0
    assert db.execute("DELETE FROM events WHERE others LIKE 'ROW%' OR a > ?", (24,)) == 8
    assert db.execute("DELETE FROM events WHERE NULL") == 0
    assert db.execute("CREATE TABLE copy AS SELECT * FROM events") == 22
    assert db.execute("DELETE FROM events") == 22
    assert db.execute("TRUNCATE events, copy, copy") == 22
    assert (db.count("events"), db.count("copy")) == (0, 0)


def test_an_update_moves_rows_between_partitions(db):
    assert db.execute("UPDATE events SET a = a + 15 WHERE a < 10") == 10
    assert partitions(db, "events") == {"p0": 0, "p1": 15, "p2": 15}
    assert db.rows("SELECT others FROM events WHERE a = 24 ORDER BY 1") == [("row 24",), ("row 9",)]


def test_only_files_with_changed_rows_are_written_again(cluster, db):
    before = data_files(cluster)
    db.execute("DELETE FROM events WHERE a >= 20")
    assert not data_files(cluster) - before
    db.execute("DELETE FROM events WHERE others = 'row 12'")
    assert len({file.name for file in data_files(cluster) - before}) == 1


def test_new_values_come_from_the_old_row(db):
    db.execute("CREATE TABLE t (a INT, b INT, c INT DEFAULT 7)")
    db.execute("INSERT INTO t VALUES (1, 2, 3), (1, 2, 3)")
    assert db.execute("UPDATE t SET (a, b) = (b, a), c = DEFAULT") == 2
    assert db.rows("SELECT * FROM t") == [(2, 1, 7)] * 2


def test_other_tables_choose_the_rows(db):
    db.execute("CREATE TABLE fixes AS VALUES (1, 'one'), (15, 'two'), (15, 'three'), (99, 'four')")
    update = "UPDATE events e SET others = column2 FROM fixes WHERE e.a = column1"
    with fails(INVALID_ARGUMENT, "more than one row"):
        db.execute(update)
    assert db.execute(f"{update} AND column2 <> 'three'") == 2
    assert db.rows("SELECT a FROM events WHERE others NOT LIKE 'row%' ORDER BY a") == [(1,), (15,)]
    assert db.execute("DELETE FROM events USING fixes WHERE a = column1") == 2
    assert db.execute("DELETE FROM events WHERE a - 1 NOT IN (SELECT a FROM events)") == 3


def test_a_random_condition_is_evaluated_once_for_each_row(db):
    changed = db.execute("UPDATE events SET others = NULL WHERE random() < 0.5")
    totals = db.rows("SELECT count(*), count(DISTINCT a), count(others) FROM events")
    assert totals == [(30, 30, 30 - changed)]


def test_rows_of_parameters_are_applied_in_order_and_in_one_commit(db):
    update = "UPDATE events SET a = ? WHERE a = ?"
    with db.connection.cursor() as cursor:
        with fails(INVALID_ARGUMENT, "does not fit"):
            cursor.executemany(update, [(100, 1), (2**40, 2)])
        cursor.executemany(update, [(100, 0), (-5, 100)])
    assert db.rows("SELECT min(a), max(a), count(*) FROM events") == [(-5, 29, 30)]


@pytest.mark.parametrize(
    ("statement", "status", "cause"),
    [
        ("UPDATE events SET a = 100 / (a - 29)", INVALID_ARGUMENT, "zero"),
        ("UPDATE events SET a = others", INVALID_ARGUMENT, "does not fit"),
        ("UPDATE events SET a = 1, a = 2", INVALID_ARGUMENT, "twice"),
        ("UPDATE events SET b = 1", INVALID_ARGUMENT, '"b"'),
        ("DELETE FROM events WHERE 100 / (a - 29) < 0", INVALID_ARGUMENT, "zero"),
        ("DELETE FROM events LIMIT 1", UNIMPLEMENTED, "LIMIT"),
        ("DELETE FROM events RETURNING a", UNIMPLEMENTED, "RETURNING"),
        ("CREATE TABLE events AS SELECT 1 AS a", ALREADY_EXISTS, "events"),
        ("CREATE OR REPLACE TABLE events AS SELECT 1 / a FROM events", INVALID_ARGUMENT, "zero"),
    ],
)
def test_a_statement_that_fails_changes_nothing(db, statement, status, cause):
    with fails(status, cause):
        db.execute(statement)
    assert db.rows("SELECT * FROM events ORDER BY a") == [(n, f"row {n}") for n in range(30)]


def test_create_table_as_takes_a_layout_and_declared_columns(db):
    db.execute(f"CREATE TABLE t {ranges('b', 5)} AS SELECT a / 2 AS b FROM events")
    assert partitions(db, "t") == {"p0": 10, "p1": 20}
    db.execute("CREATE OR REPLACE TABLE t (c TEXT PRIMARY KEY) AS SELECT max(b) FROM t")
    assert db.arrow("SELECT * FROM t").to_pydict() == {"c": ["14"]}


def test_rows_are_found_in_every_segment_of_a_large_file(db):
    rows = (1 << 20) + 1000
    db.execute(
        "CREATE TABLE t (a INT) CLUSTERED BY (a) INTO 1 SHARDS WITH (number_of_replicas = 0)"
        f" AS SELECT n FROM generate_series(1, {rows}) n"
    )
    assert db.execute(f"UPDATE t SET a = -a WHERE a IN (5, {rows - 5})") == 2
    assert db.rows("SELECT count(*), sum(a) FROM t") == [(rows, rows * (rows + 1) // 2 - 2 * rows)]


@pytest.mark.parametrize(("seed", "layout"), list(enumerate(LAYOUTS.values())), ids=LAYOUTS)
def test_random_changes_agree_with_duckdb(db, seed, layout):
    assert Comparison(db, layout, seed).run(statements=15) > 0


@pytest.mark.parametrize(
    "increment",
    [
        "UPDATE t SET v = v + 1 WHERE id = 1",
        "INSERT INTO t VALUES (1, 1) ON CONFLICT (id) DO UPDATE SET v = v + 1",
        "INSERT INTO t SELECT id, v + 1 FROM t WHERE id = 1"
        " ON CONFLICT (id) DO UPDATE SET v = excluded.v",
    ],
    ids=["update", "upsert", "upsert from the table"],
)
def test_no_concurrent_increment_is_lost(db, frontends, increment):
    db.execute(f"CREATE TABLE t (id INT PRIMARY KEY, v INT) {ranges('v', 5, 10)}")
    db.execute("CREATE INDEX by_v ON t (v)")
    db.execute("INSERT INTO t VALUES (1, 0), (2, 0)")

    def work(client, _):
        return sum(client.execute(increment) for _ in range(4))

    assert at_once(frontends * 2, work) == [4] * 4
    assert db.rows("SELECT id, v FROM t ORDER BY id") == [(1, 16), (2, 0)]
    assert db.rows("SELECT v FROM t WHERE v > 0") == [(16,)]


def test_readers_never_see_half_of_an_update(db, frontends):
    def work(client, number):
        if number < 2:
            return {client.execute("UPDATE events SET a = (a + 7) % 30") for _ in range(3)}
        return {client.value("SELECT count(DISTINCT a) * count(*) FROM events") for _ in range(10)}

    assert at_once(frontends * 2, work) == [{30}, {30}, {900}, {900}]
    assert db.value("SELECT a FROM events WHERE others = 'row 0'") == 6 * 7 % 30


def test_messages_name_no_hidden_column(db):
    with pytest.raises(adbc_driver_manager.Error, match="nope") as caught:
        db.execute("UPDATE events SET a = nope")
    assert "position" not in str(caught.value)
