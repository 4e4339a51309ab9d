"""Joins are local, broadcast or shuffled, as layouts and statistics decide."""

import pytest

from tests.harness import ranges

ROWS = 30_000
BY_RANGE = ranges("id", 10_000, 20_000)
BY_HASH = "CLUSTERED BY (id) INTO 4 SHARDS"
TABLES = {
    "ranged": (ROWS, BY_RANGE),
    "ranged_alike": (ROWS, BY_RANGE),
    "hashed": (ROWS, BY_HASH),
    "hashed_alike": (ROWS, BY_HASH),
    "small": (10, BY_HASH),
    "reference": (10, "REPLICATED"),
}


@pytest.fixture(scope="module")
def db(module_db):
    for table, (count, layout) in TABLES.items():
        module_db.execute(f"CREATE TABLE {table} (id BIGINT, mirror BIGINT, digit INT) {layout}")
        module_db.execute(
            f"INSERT INTO {table} SELECT n, {count - 1} - n, n % 10"
            f" FROM generate_series(0, {count - 1}) n"
        )
    return module_db


def check(db, source, count):
    """Checks that the datanodes join `source` to `count` rows, and returns the plan."""
    query = f"SELECT count(*) FROM {source}"
    plan = db.analyze(query)
    assert plan.rows_to_frontend <= 3
    assert db.value(query) == count
    return plan


@pytest.mark.parametrize(
    ("source", "count"),
    [
        ("ranged a JOIN ranged_alike b ON a.id = b.id", ROWS),
        ("hashed a JOIN hashed_alike b ON a.id = b.id", ROWS),
        ("hashed a FULL JOIN hashed_alike b ON a.id = b.id AND a.digit = 0", ROWS + ROWS * 9 // 10),
        ("ranged a LEFT JOIN ranged_alike b ON a.id = b.id AND b.id < 5", ROWS),
        ("ranged WHERE id IN (SELECT id FROM ranged_alike WHERE digit = 3)", ROWS // 10),
        ("ranged a JOIN reference b ON a.digit = b.id", ROWS),
        ("reference b JOIN hashed a ON a.digit = b.id", ROWS),
        ("hashed a LEFT JOIN reference b ON a.id = b.id WHERE b.id IS NULL", ROWS - 10),
    ],
)
def test_local(db, source, count):
    plan = check(db, source, count)
    assert (plan.shuffles, plan.broadcasts) == (0, 0)


@pytest.mark.parametrize(
    ("source", "count"),
    [
        ("ranged a JOIN small b ON a.digit = b.mirror", ROWS),
        ("small b JOIN ranged a ON a.digit = b.mirror", ROWS),
        ("ranged a LEFT JOIN small b ON a.mirror = b.mirror", ROWS),
        ("ranged a JOIN hashed b ON a.mirror = b.mirror WHERE b.id < 5", 5),
        ("ranged a WHERE EXISTS (SELECT 1 FROM small b WHERE b.mirror = a.mirror)", 10),
    ],
)
def test_the_small_side_is_broadcast(db, source, count):
    plan = check(db, source, count)
    assert (plan.shuffles, plan.broadcasts) == (0, 1)


@pytest.mark.parametrize(
    ("source", "count"),
    [
        ("ranged a JOIN hashed b ON a.mirror = b.mirror", ROWS),
        ("ranged a JOIN ranged_alike b ON a.mirror = b.mirror", ROWS),
        ("ranged a FULL JOIN hashed b ON a.mirror = b.mirror + 100", ROWS + 100),
        ("ranged a WHERE NOT EXISTS (SELECT 1 FROM hashed b WHERE b.mirror + 7 = a.mirror)", 7),
    ],
)
def test_two_large_sides_are_shuffled(db, source, count):
    plan = check(db, source, count)
    assert (plan.shuffles, plan.broadcasts) == (2, 0)


def test_a_filter_prunes_both_sides(db):
    plan = check(db, "ranged a JOIN ranged_alike b ON a.id = b.id WHERE a.id < 100", 100)
    assert (plan.partitions, plan.tickets) == ((2, 6), 1)


def test_join_order_follows_statistics(db):
    # Taken in the order written, this begins with a cross product of 900 million rows.
    check(db, "ranged a, hashed b, small c WHERE a.mirror = c.id AND b.mirror = c.mirror", 10)


def test_a_reference_table_is_read_from_one_node(db):
    query = "SELECT count(*), sum(id) FROM reference"
    assert db.explain(query).tickets == 1
    assert db.rows(query) == [(10, 45)]


def test_analyze_is_accepted_and_not_needed(db):
    query = "SELECT count(*) FROM small b JOIN ranged a ON a.digit = b.mirror"
    before = db.explain(query)
    db.execute("ANALYZE small")
    db.execute("ANALYZE ranged")
    assert db.explain(query).lines[-4:] == before.lines[-4:]


@pytest.mark.parametrize("dimension", ["reference", "small"])
@pytest.mark.parametrize(("key", "is_early"), [("a.digit", True), ("a.id % 10", False)])
def test_a_table_with_few_join_keys_is_aggregated_below_the_join(db, dimension, key, is_early):
    query = f"""
        SELECT b.mirror / 5, count(*), sum(a.id) FROM ranged a JOIN {dimension} b ON {key} = b.id
        GROUP BY 1 ORDER BY 1
    """
    below_join = "\n".join(db.explain(query).lines).split("join")[-1]
    assert ("Partial aggregate" in below_join) == is_early
    sums = [sum(n for n in range(ROWS) if (9 - n % 10) // 5 == half) for half in (0, 1)]
    assert db.rows(query) == [(0, ROWS // 2, sums[0]), (1, ROWS // 2, sums[1])]


def test_a_subquery_s_value_prunes_segments(db):
    query = "SELECT count(*) FROM ranged WHERE id > (SELECT max(id) - 5 FROM ranged)"
    assert db.analyze(query).mentions("segments pruned: 2")
    assert db.value(query) == 5


def test_an_integer_is_compared_with_an_average_in_its_scan(db):
    query = "SELECT count(*) FROM ranged WHERE id > (SELECT avg(id) FROM ranged)"
    assert db.analyze(query).mentions("segments pruned: 1")
    assert db.value(query) == ROWS // 2
