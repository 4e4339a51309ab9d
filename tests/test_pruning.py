"""Which partitions and shards a filter keeps, as EXPLAIN shows it."""

import pytest

from tests.harness import ranges


@pytest.fixture(scope="module")
def db(module_db):
    db = module_db
    for table, layout in {
        "by_range": ranges("a", 10, 20),
        "by_pair": ranges("a, b", "10, 0", "10, 2", "20, MAXVALUE"),
        "by_hash": "CLUSTERED BY (a) INTO 4 SHARDS",
        "by_both": f"{ranges('a', 10, 20)} CLUSTERED BY (c) INTO 2 SHARDS",
    }.items():
        db.execute(f"CREATE TABLE {table} (a INT, b INT, c INT) {layout}")
        db.execute(
            f"INSERT INTO {table} SELECT n / 10, n % 10, n FROM generate_series(0, 299) n"
            " UNION ALL SELECT NULL, 0, -1"
        )
    return db


@pytest.mark.parametrize(
    ("predicate", "kept", "count"),
    [
        ("a < 10", ["p0"], 100),
        ("a <= 10", ["p0", "p1"], 110),
        ("a = 10", ["p1"], 10),
        ("20 <= a", ["p2"], 100),
        ("a >= 10 AND a < 20", ["p1"], 100),
        ("a BETWEEN 12 AND 20", ["p1", "p2"], 90),
        ("a NOT BETWEEN 5 AND 24", ["p0", "p2"], 100),
        ("a < 3 OR a > 27", ["p0", "p2"], 50),
        ("NOT (a < 20)", ["p2"], 100),
        ("a IN (1, 25)", ["p0", "p2"], 20),
        (f"a IN ({', '.join(map(str, range(20, 70)))})", ["p2"], 100),
        ("a IS NULL", ["p0"], 1),
        ("a = 15 AND b = 1", ["p1"], 1),
        ("a = 15 OR b = 1", ["p0", "p1", "p2"], 39),
    ],
)
def test_range_partitions(db, predicate, kept, count):
    query = f"SELECT count(*), sum(c) FROM by_range WHERE {predicate}"
    plan = db.explain(query)
    assert plan.partitions == (len(kept), 3)
    assert plan.tickets == len(kept)
    assert [name for name in ("p0", "p1", "p2") if plan.mentions(name)] == kept
    assert db.rows(query)[0][0] == count


@pytest.mark.parametrize("predicate", ["a < 10 AND a > 20", "a = NULL", "a > 1000", "c > 1000"])
def test_a_query_that_keeps_nothing_sends_no_ticket(db, predicate):
    query = f"SELECT count(*), sum(c) FROM by_range WHERE {predicate}"
    plan = db.analyze(query)
    assert (plan.partitions[0], plan.tickets, plan.rows_to_frontend) == (0, 0, 0)
    assert db.rows(query) == [(0, None)]


def test_file_statistics_prune_by_a_column_outside_the_key(db):
    query = "SELECT a, b FROM by_range WHERE c = 157"
    assert db.explain(query).tickets == 1
    assert db.rows(query) == [(15, 7)]


@pytest.mark.parametrize(
    ("predicate", "kept", "count"),
    [("a = 10 AND b = 1", 1, 1), ("a = 10", 2, 10), ("a = 20", 1, 10), ("a > 20", 1, 90)],
)
def test_range_on_two_columns(db, predicate, kept, count):
    query = f"SELECT c FROM by_pair WHERE {predicate}"
    assert db.explain(query).partitions == (kept, 4)
    assert len(db.rows(query)) == count


@pytest.mark.parametrize(
    ("predicate", "most", "count"),
    [("a = 17", 1, 10), ("a IN (13, 17)", 2, 20), ("a = 13 OR a = 17", 2, 20)],
)
def test_equality_prunes_shards(db, predicate, most, count):
    query = f"SELECT c FROM by_hash WHERE {predicate}"
    kept, total = db.explain(query).partitions
    assert 1 <= kept <= most
    assert total == 4
    assert len(db.rows(query)) == count


@pytest.mark.parametrize(
    ("predicate", "kept", "count"), [("true", 6, 301), ("a = 15", 2, 10), ("c = 157", 1, 1)]
)
def test_shards_inside_ranges(db, predicate, kept, count):
    query = f"SELECT c FROM by_both WHERE {predicate}"
    assert db.explain(query).partitions == (kept, 6)
    assert len(db.rows(query)) == count


def test_a_cached_plan_is_pruned_again_for_each_value(db):
    for a in (5, 25, 15, 5):
        assert db.value(f"SELECT min(c) FROM by_range WHERE a = {a}") == a * 10
        assert db.value("SELECT min(c) FROM by_range WHERE a = ?", (a,)) == a * 10
