"""Creating, filling and dropping tables."""

from datetime import UTC, datetime

import pytest

from tests.harness import NOT_FOUND, Client, fails, ranges


def test_insert_reports_its_row_count(db):
    db.execute("CREATE TABLE t (a INT, b TEXT)")
    assert db.execute("INSERT INTO t VALUES (1, 'one'), (2, NULL)") == 2
    assert db.execute("INSERT INTO t SELECT a + 10, b FROM t") == 2
    assert db.execute("INSERT INTO t SELECT a, b FROM t WHERE a < 0") == 0
    assert db.rows("SELECT * FROM t ORDER BY a") == [(1, "one"), (2, None), (11, "one"), (12, None)]


@pytest.mark.parametrize(
    "select", ["SELECT value FROM generate_series(1, 9)", "SELECT n FROM generate_series(1, 9) n"]
)
def test_generate_series(db, select):
    db.execute("CREATE TABLE t (a INT)")
    db.execute(f"INSERT INTO t {select}")
    assert db.rows("SELECT count(*), sum(a) FROM t") == [(9, 45)]


@pytest.mark.usefixtures("events")
def test_insert_select_routes_rows_to_another_layout(db):
    db.execute(f"CREATE TABLE t (b INT, others TEXT) {ranges('b', -20, -5)}")
    assert db.execute("INSERT INTO t SELECT -a, others FROM events") == 30
    query = "SELECT count(*), min(b), max(b) FROM t WHERE b < -20"
    assert db.rows(query) == [(9, -29, -21)]
    assert db.explain(query).partitions == (1, 3)


def test_omitted_columns_take_their_defaults(db):
    db.execute("CREATE TABLE t (a INT NOT NULL, b TEXT DEFAULT 'none', c INT DEFAULT 2 + 3, d INT)")
    db.execute("INSERT INTO t (a) VALUES (1)")
    db.execute("INSERT INTO t (d, b, a) VALUES (7, NULL, 2)")
    assert db.rows("SELECT * FROM t ORDER BY a") == [(1, "none", 5, None), (2, None, 5, 7)]


def test_now_has_one_value_in_a_statement_and_a_new_one_in_the_next(db):
    db.execute(
        f"CREATE TABLE t (a INT, ts TIMESTAMP WITH TIME ZONE DEFAULT now()) {ranges('a', 5)}"
    )
    began = datetime.now(UTC)
    for _ in range(2):
        db.execute("INSERT INTO t (a) SELECT n FROM generate_series(1, 9) n")
    (first, first_rows), (second, second_rows) = db.rows(
        "SELECT ts, count(*) FROM t GROUP BY ts ORDER BY ts"
    )
    assert (first_rows, second_rows) == (9, 9)
    assert began <= first < second < db.value("SELECT now()") < db.value("SELECT now()")


def test_if_exists_and_if_not_exists(db):
    db.execute("DROP TABLE IF EXISTS t")
    db.execute("CREATE TABLE IF NOT EXISTS t (a INT)")
    db.execute("INSERT INTO t VALUES (1)")
    db.execute("CREATE TABLE IF NOT EXISTS t (other TEXT)")
    assert db.arrow("SELECT * FROM t").to_pydict() == {"a": [1]}
    db.execute("DROP TABLE IF EXISTS t")
    with fails(NOT_FOUND):
        db.rows("SELECT * FROM t")


def test_a_cached_plan_sees_new_rows_and_a_new_table_of_the_same_name(db):
    query = "SELECT max(a) FROM t"
    db.execute("CREATE TABLE t (a INT)")
    assert db.value(query) is None
    db.execute("INSERT INTO t VALUES (4)")
    assert db.value(query) == 4
    db.execute("DROP TABLE t")
    db.execute("CREATE TABLE t (pad INT, a TEXT)")
    db.execute("INSERT INTO t VALUES (9, 'new')")
    assert db.value(query) == "new"


def test_order_by_and_with_clauses(db):
    db.execute(
        f"CREATE TABLE t (a INT, b INT) {ranges('a', 50)} ORDER BY (b, a)"
        " WITH (number_of_replicas = 0)"
    )
    db.execute("INSERT INTO t SELECT n, n * 37 % 100 FROM generate_series(0, 99) n")
    expected = sorted((n * 37 % 100, n) for n in range(100))
    assert db.rows("SELECT b, a FROM t WHERE b < 20 ORDER BY b") == expected[:20]


def test_quoted_names_keep_their_case(db):
    db.execute('CREATE TABLE "Größe 1" ("Mixed Case" INT, Folded INT)')
    db.execute('INSERT INTO "Größe 1" VALUES (1, 2)')
    assert db.arrow('SELECT * FROM "Größe 1"').to_pydict() == {"Mixed Case": [1], "folded": [2]}


def test_three_partitions_lie_one_on_each_datanode(own_cluster):
    with Client(own_cluster) as db:
        db.execute(f"CREATE TABLE t (a INT) {ranges('a', 10, 20)} WITH (number_of_replicas = 0)")
        db.execute("INSERT INTO t VALUES (5), (15), (25)")
    files = [list(node.data.glob("files/*.parquet")) for node in own_cluster.datanodes]
    assert [len(held) for held in files] == [1, 1, 1]
