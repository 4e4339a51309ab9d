"""Groups by the hundred thousand: top groups, shared dictionaries, and days on one datanode."""

import re

import duckdb
import pytest

from tests.harness import ranges

ROWS = 400_000
VISITS = f"""
    SELECT (n % 3)::int AS part,
        (hash(8 * n + 1) % 700) * (hash(8 * n + 2) % 900) * 1000003 AS visitor,
        CASE WHEN n % 50 > 0
            THEN 'page ' || (hash(8 * n + 3) % 600) * (hash(8 * n + 4) % 800) END AS page,
        (hash(8 * n + 5) % 1000)::int AS even,
        (hash(8 * n + 6) % 2000)::int - 1000 AS signed,
        CASE WHEN n % 7 > 0 THEN (hash(8 * n + 7) % 1000) / 8 END AS sometimes,
        (hash(8 * n + 8) % 9999 / 100)::decimal(9, 2) AS price,
        timestamp '2025-01-01' + to_seconds(n::bigint) AS ts
    FROM range({ROWS}) AS numbers(n)
"""
COLUMNS = """(part INT, visitor BIGINT, page TEXT, even INT, signed INT, sometimes DOUBLE,
    price DECIMAL(9, 2), ts TIMESTAMP)"""


@pytest.fixture(scope="module")
def duck():
    with duckdb.connect() as duck:
        duck.execute(f"CREATE TABLE visits {COLUMNS}; INSERT INTO visits {VISITS}")
        yield duck


@pytest.fixture(scope="module")
def db(module_db, duck):
    module_db.execute(f"CREATE TABLE visits {COLUMNS} {ranges('part', 1, 2)}")
    for half in (0, 1):
        rows = duck.sql(f"SELECT * FROM visits WHERE even % 2 = {half}")
        module_db.ingest("visits", rows.to_arrow_table())
    return module_db


def shuffled_rows(db, sql):
    plan = "\n".join(db.analyze(sql).lines)
    return int(re.search(r"Shuffle by.*?sent (\d+)", plan, re.DOTALL)[1])


@pytest.mark.parametrize("keys", ["visitor", "page", "page, even % 2", "upper(page)"])
@pytest.mark.parametrize(
    ("amount", "rest"),
    [
        ("count(*)", "ORDER BY amount DESC, {keys} LIMIT 10"),
        ("count(*)", "ORDER BY amount DESC, {keys} LIMIT 10 OFFSET 3000"),
        ("count(*)", "HAVING count(*) > 20 ORDER BY amount DESC, {keys} LIMIT 50"),
        ("count(*)", "HAVING count(*) < 3 ORDER BY amount DESC, {keys} LIMIT 5"),
        ("sum(even)", "ORDER BY amount DESC, {keys} LIMIT 100"),
        ("sum(signed)", "ORDER BY amount DESC, {keys} LIMIT 10"),
        ("sum(price)", "ORDER BY amount DESC, {keys} LIMIT 10"),
        ("sum(sometimes)", "ORDER BY amount DESC NULLS FIRST, {keys} LIMIT 10"),
        ("sum(sometimes)", "ORDER BY amount DESC NULLS LAST, {keys} LIMIT 10"),
        ("max(sometimes)", "ORDER BY amount DESC NULLS FIRST, {keys} LIMIT 10"),
        ("max(sometimes - even)", "ORDER BY amount DESC NULLS LAST, {keys} LIMIT 10"),
        (
            "max(signed - 2000)",
            "HAVING max(signed - 2000) > -1002 ORDER BY amount DESC, {keys} LIMIT 9",
        ),
        ("min(ts)", "ORDER BY amount, {keys} LIMIT 10"),
        ("min(price)", "HAVING min(price) > 50 ORDER BY amount, {keys} LIMIT 10"),
        ("min(signed)", "ORDER BY amount DESC, {keys} LIMIT 10"),
    ],
)
def test_top_groups_are_exact(db, duck, keys, amount, rest):
    sql = f"SELECT {keys}, avg(part), {amount} AS amount, max(ts) FROM visits GROUP BY {keys} "
    sql += rest.format(keys=keys)
    assert db.rows(sql) == duck.sql(sql).fetchall()


def test_a_winner_that_leads_on_no_datanode_is_found(db):
    db.execute(f"CREATE TABLE votes (part INT, name BIGINT, n INT) {ranges('part', 1, 2)}")
    # Each datanode has 2,000 names of its own with 100 votes. Name 0 has 40 on each.
    db.execute("""
        INSERT INTO votes SELECT n % 3, n + 1, CASE WHEN n % 50 = 0 THEN 100 ELSE 50 END
        FROM generate_series(0, 299999) n
        UNION ALL SELECT n, 0, 40 FROM generate_series(0, 2) n
    """)
    sql = "SELECT name, sum(n) FROM votes GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 2"
    assert db.rows(sql) == [(0, 120), (1, 100)]


@pytest.mark.parametrize(
    ("amount", "ranked", "unranked"),
    [("count(*)", "DESC", "ASC"), ("max(ts)", "DESC", "ASC"), ("min(ts)", "ASC", "DESC")],
)
def test_only_contenders_are_shuffled(db, amount, ranked, unranked):
    sql = f"SELECT page, {amount} AS n FROM visits GROUP BY 1 ORDER BY n {{}} LIMIT 2"
    assert 20 * shuffled_rows(db, sql.format(ranked)) < shuffled_rows(db, sql.format(unranked))


@pytest.mark.parametrize("keys", ["even % 4", "even", "page", "ROLLUP (even % 4, even % 3)", "()"])
@pytest.mark.parametrize("rows", ["true", "part = 1", "signed > 5000"])
def test_lists_of_values_are_merged_wherever_they_lie(db, duck, keys, rows):
    sql = f"""
        SELECT count(*), sum(median), sum(quartile), sum(pages), sum(visitors), sum(times) FROM (
            SELECT median(sometimes) AS median,
                percentile_cont(0.25) WITHIN GROUP (ORDER BY signed)
                    FILTER (WHERE price > 9) AS quartile,
                count(DISTINCT page) AS pages, count(DISTINCT visitor) AS visitors,
                count(DISTINCT ts) AS times
            FROM visits WHERE {rows} {"" if keys == "()" else f"GROUP BY {keys}"}
        )
    """
    assert db.rows(sql) == duck.sql(sql).fetchall()


def test_long_lists_are_not_merged_on_the_frontend(db):
    assert db.explain("SELECT even % 4, median(sometimes) FROM visits GROUP BY 1").shuffles == 1


def test_a_shared_dictionary_follows_changes(db):
    db.execute("CREATE TABLE copied AS SELECT page, visitor FROM visits")
    sql = "SELECT count(DISTINCT page), count(DISTINCT visitor), max(page) FROM copied"
    pages, visitors, _ = db.rows(sql)[0]
    for change, answer in [
        ("INSERT INTO copied VALUES ('zz', -1), ('a', -2)", (pages + 2, visitors + 2, "zz")),
        ("UPDATE copied SET page = 'z' WHERE visitor < 0", (pages + 1, visitors + 2, "z")),
        ("DELETE FROM copied WHERE visitor <> -1", (1, 1, "z")),
    ]:
        db.execute(change)
        assert [db.rows(sql)[0] for _ in range(3)] == [answer] * 3


@pytest.mark.parametrize(
    ("bucket", "shuffles"),
    [
        ("date_trunc('day', ts)", 0),
        ("date_bin(INTERVAL '6 hours', ts)", 0),
        ("date_bin(INTERVAL '7 hours', ts)", 1),
        ("extract(hour FROM ts)", 1),
    ],
)
def test_a_day_on_one_datanode_needs_no_shuffle(db, bucket, shuffles):
    layout = "PARTITION BY RANGE (ts) EVERY (INTERVAL '1 day')"
    db.execute(f"CREATE TABLE IF NOT EXISTS daily {COLUMNS} {layout}")
    if db.count("daily") == 0:
        db.execute("INSERT INTO daily SELECT * FROM visits")
    sql = (
        f"SELECT count(*), max(n) FROM (SELECT {bucket}, page, count(*) n FROM {{}} GROUP BY 1, 2)"
    )
    assert db.explain(sql.format("daily")).shuffles == shuffles
    assert db.rows(sql.format("daily")) == db.rows(sql.format("visits"))


@pytest.mark.parametrize("value", ["page", "visitor", "CAST(ts AS DATE)", "even > 500"])
@pytest.mark.parametrize(
    "source", ["visits", "visits JOIN (VALUES (0), (1)) p (part) USING (part)"]
)
def test_distinct_counts_of_many_groups(db, duck, value, source):
    sql = f"""
        SELECT n, passing, count(*) FROM (
            SELECT count(DISTINCT {value}) AS n,
                count(DISTINCT {value}) FILTER (WHERE signed > 0) AS passing
            FROM {source} GROUP BY price, signed % 5
        ) GROUP BY 1, 2 ORDER BY 1, 2
    """
    assert db.rows(sql) == duck.sql(sql).fetchall()


def test_a_distinct_count_takes_little_memory_for_each_group(db):
    sql = "SELECT visitor, count(DISTINCT page) FROM visits GROUP BY 1 ORDER BY 2 DESC LIMIT 1"
    (peak,) = (line for line in db.analyze(sql).lines if line.startswith("peak memory"))
    size, unit = peak.split()[-2:]
    assert unit == "MiB"
    assert float(size) < 150
