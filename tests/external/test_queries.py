"""An external table is queried like any other, and its copies count once."""

import shutil

import pytest


@pytest.fixture
def days(lake):
    """Ten rows for each of six days, two days on each datanode."""
    for day in range(1, 7):
        numbers = range(10 * day, 10 * day + 10)
        kinds = [f"kind {n % 2}" for n in numbers]
        lake.write(f"day={day}/part.parquet", (day - 1) // 2, n=numbers, kind=kinds)
    lake.create()


def test_files_on_all_nodes_make_one_table_with_no_copy(shared_cluster, lake, db, days):
    assert lake.numbers() == list(range(10, 70))
    assert db.arrow("SELECT * FROM t").schema.names == ["n", "kind", "day"]
    assert not [file for node in shared_cluster.datanodes for file in node.data.rglob("*.parquet")]


@pytest.mark.parametrize(
    ("where", "days_read", "tickets", "rows"),
    [
        ("true", 6, 3, 60),
        ("day = 3", 1, 1, 10),
        ("day IN (1, 6)", 2, 2, 20),
        ("day > 4", 2, 1, 20),
        ("day = 9", 0, 0, 0),
        ("n BETWEEN 25 AND 34", 2, 2, 10),
    ],
)
def test_folders_and_statistics_prune(db, days, where, days_read, tickets, rows):
    plan = db.explain(f"SELECT n FROM t WHERE {where}")
    assert (plan.partitions, plan.tickets) == ((days_read, 6), tickets), plan
    assert db.value(f"SELECT count(*) FROM t WHERE {where}") == rows


def test_filters_and_aggregates_run_on_the_datanodes(db, days):
    query = "SELECT kind, sum(n) FROM t WHERE n % 10 < 2 GROUP BY kind ORDER BY kind"
    assert db.rows(query) == [("kind 0", 210), ("kind 1", 216)]
    assert db.analyze(query).rows_to_frontend == 6


def test_joins_with_stored_tables_and_copies_into_them(db, days):
    db.execute("CREATE TABLE names (day INT, name TEXT)")
    db.execute("INSERT INTO names VALUES (1, 'one'), (6, 'six')")
    query = "SELECT name, min(n) FROM t JOIN names USING (day) GROUP BY name ORDER BY name"
    assert db.rows(query) == [("one", 10), ("six", 60)]
    assert db.execute("INSERT INTO names SELECT day, kind FROM t WHERE day > 1") == 50


def test_the_same_folder_on_several_nodes_is_one_group(lake, db):
    for node in range(3):
        lake.write(f"day=1/{node}.parquet", node, n=[node])
    lake.create()
    assert db.rows("SELECT day, count(*), count(DISTINCT day) FROM t GROUP BY day") == [(1, 3, 1)]


def test_identical_copies_count_once_and_other_files_all_count(lake):
    first = lake.write("part.parquet", 0, n=[1])
    shutil.copy(first, lake.path("part.parquet", 1))
    shutil.copy(first, lake.path("elsewhere.parquet", 1))
    other = lake.write("part.parquet", 2, n=[2])
    assert other.stat().st_size == first.stat().st_size
    lake.create()
    assert lake.numbers() == [1, 1, 2]


def test_copies_are_read_by_all_their_nodes(lake, db):
    # With this many, the chance that one node gets none is below one in ten million.
    for n in range(45):
        for node in range(3):
            lake.write(f"{n}.parquet", node, n=[n])
    lake.create()
    assert lake.numbers() == list(range(45))
    assert db.explain("SELECT sum(n) FROM t").tickets == 3
