"""Where grouping runs: on the datanodes, with a shuffle only when it is needed."""

from collections import Counter

import pytest

from tests.harness import ranges

METRICS = 3000
ROWS = 120_000
GROUPS = 40_000


@pytest.fixture(scope="module")
def db(module_db):
    db = module_db
    db.execute("""
        CREATE TABLE metrics (id text PRIMARY KEY, value double NOT NULL, sensor_type text NOT NULL,
            ts timestamp with time zone DEFAULT now() NOT NULL)
          CLUSTERED INTO 4 SHARDS WITH (number_of_replicas = 0)
    """)
    db.execute(f"""
        INSERT INTO metrics (id, value, sensor_type)
        SELECT concat('k', n), n, CASE n % 6 WHEN 0 THEN 'wind' WHEN 1 THEN 'rain'
                                             WHEN 2 THEN 'rain' ELSE 'heat' END
        FROM generate_series(1, {METRICS}) n
    """)
    # Each account and each item has one row in each of the three months.
    db.execute(
        "CREATE TABLE sales (month INT, account INT, item INT, amount BIGINT)"
        f" {ranges('month', 1, 2)} CLUSTERED BY (account) INTO 2 SHARDS"
    )
    db.execute(f"""
        INSERT INTO sales SELECT n / {GROUPS}, n % {GROUPS}, n * 7 % {GROUPS}, n
        FROM generate_series(0, {ROWS - 1}) n
    """)
    return db


def test_few_groups_send_one_row_for_each_group_and_node(db):
    query = "SELECT sensor_type, count(*) FROM metrics GROUP BY sensor_type ORDER BY count(*) DESC"
    plan = db.analyze(query)
    assert (plan.tickets, plan.shuffles) == (3, 0)
    assert plan.rows_to_frontend <= 3 * 3
    assert db.rows(query) == [("heat", 1500), ("rain", 1000), ("wind", 500)]


def test_grouping_by_the_routing_key_needs_no_shuffle(db):
    query = "SELECT id, sum(value) FROM metrics GROUP BY id HAVING sum(value) <= 2 ORDER BY id"
    plan = db.analyze(query)
    assert (plan.shuffles, plan.rows_to_frontend) == (0, 2)
    assert db.rows(query) == [("k1", 1), ("k2", 2)]


def test_the_primary_key_routes(db):
    query = "SELECT value FROM metrics WHERE id = 'k7'"
    plan = db.explain(query)
    assert (plan.partitions, plan.tickets) == ((1, 4), 1)
    assert db.value(query) == 7


def test_hints_are_only_comments(db):
    query = "SELECT {} sensor_type, count(*) FROM metrics GROUP BY 1"
    hinted = db.explain(query.format("/*+ SeqScan(metrics) Shuffle */"))
    assert hinted.lines == db.explain(query.format("")).lines


@pytest.mark.parametrize(
    ("key", "of_row"), [("item", lambda n: n * 7 % GROUPS), ("account", lambda n: n % GROUPS)]
)
def test_many_groups_are_shuffled_and_cut_on_the_datanodes(db, key, of_row):
    # `account` routes, but its groups still span the ranges.
    query = f"SELECT {key}, sum(amount) FROM sales GROUP BY 1 ORDER BY 2 DESC LIMIT 2"
    totals = Counter()
    for n in range(ROWS):
        totals[of_row(n)] += n
    plan = db.analyze(query)
    assert plan.shuffles == 1
    assert plan.rows_to_frontend <= 3 * 2
    assert db.rows(query) == totals.most_common(2)


def test_keys_that_cover_the_layout_need_no_shuffle(db):
    query = "SELECT month, account FROM sales GROUP BY 1, 2 ORDER BY sum(amount) DESC LIMIT 1"
    plan = db.analyze(query)
    assert plan.shuffles == 0
    assert plan.rows_to_frontend <= 3
    assert db.rows(query) == [(2, GROUPS - 1)]


@pytest.mark.parametrize(
    ("query", "answer"),
    [
        ("SELECT item FROM sales GROUP BY item HAVING min(amount) = 1", [(7,)]),
        ("SELECT count(*) FROM (SELECT DISTINCT item FROM sales)", [(GROUPS,)]),
        ("SELECT count(DISTINCT item) FROM sales", [(GROUPS,)]),
        (
            "SELECT month, count(DISTINCT item), count(*) FILTER (WHERE item < 5)"
            " FROM sales GROUP BY month ORDER BY month",
            [(month, GROUPS, 5) for month in range(3)],
        ),
        (
            "SELECT item, count(*) FROM sales GROUP BY ROLLUP (item) HAVING count(*) > 3",
            [(None, ROWS)],
        ),
        (
            "SELECT amount FROM (SELECT amount, row_number() OVER"
            " (PARTITION BY item ORDER BY month) AS nth FROM sales) WHERE nth = 2"
            " ORDER BY amount LIMIT 1",
            [(GROUPS,)],
        ),
    ],
    ids=["having", "distinct", "count distinct", "filter", "rollup", "window"],
)
def test_the_datanodes_do_the_work(db, query, answer):
    assert db.analyze(query).rows_to_frontend <= 3 * len(answer)
    assert db.rows(query) == answer


@pytest.mark.parametrize("function", ["row_number", "rank"])
def test_only_each_partition_s_leading_rows_are_shuffled(db, function):
    query = f"""
        SELECT amount FROM (
          SELECT amount, {function}() OVER (PARTITION BY item % 2 ORDER BY amount DESC) AS nth
          FROM sales)
        WHERE nth <= 2 ORDER BY amount
    """
    sent = [
        int(line.split("sent ")[1].split()[0])
        for line in db.analyze(query).lines
        if "sent " in line
    ]
    assert 0 < max(sent) < 100
    assert db.rows(query) == [(ROWS - n,) for n in (4, 3, 2, 1)]


def test_distinct_counts_of_many_values_are_shuffled_beside_other_aggregates(db):
    db.execute("CREATE TABLE taps (card BIGINT, gate INT)")
    db.execute("INSERT INTO taps SELECT n, nullif(n % 3, 0) FROM generate_series(1, 2400000) n")
    sql = """
        SELECT gate, count(*), count(DISTINCT card) FILTER (WHERE card % 2 = 0 OR card < 4)
        FROM taps GROUP BY gate ORDER BY gate
    """
    assert db.rows(sql) == [(1, 800_000, 400_001), (2, 800_000, 400_000), (None, 800_000, 400_001)]
    assert db.explain(sql).shuffles > 0
