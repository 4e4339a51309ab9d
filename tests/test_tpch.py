"""TPC-H on tables with mixed layouts, against DuckDB's answers."""

import pytest

from bench import answers, duck, tpch, wingmate
from bench.cluster import Cluster
from tests.harness import Client

SUITE = tpch.suite(scale=0.01)
QUERIES = {query.name: query for query in SUITE.queries}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return SUITE.make_data(tmp_path_factory.mktemp("tpch-data"))


@pytest.fixture(scope="module")
def expected(data):
    return duck.answers(SUITE, data)


@pytest.fixture(scope="module")
def cluster(binary, data, tmp_path_factory):
    with Cluster(binary, tmp_path_factory.mktemp("tpch")) as cluster:
        wingmate.load(cluster, SUITE, data)
        yield cluster


@pytest.fixture
def db(cluster):
    with Client(cluster) as client:
        yield client


@pytest.mark.parametrize("name", [f"q{n}" for n in range(1, 23)])
def test_answer(db, expected, name):
    answers.check(QUERIES[name], db.arrow(QUERIES[name].sql), expected[name])


@pytest.mark.parametrize(
    "join", ["orders ON l_orderkey = o_orderkey", "supplier ON l_suppkey = s_suppkey"]
)
def test_join_is_local(db, join):
    query = f"SELECT count(*) FROM lineitem JOIN {join}"
    plan = db.analyze(query)
    assert (plan.shuffles, plan.broadcasts, plan.rows_to_frontend) == (0, 0, 3)
    assert db.value(query) == db.count("lineitem")


def test_answers_survive_kill(cluster, expected):
    cluster.kill()
    cluster.start()
    with Client(cluster) as db:
        for name in ("q1", "q6"):
            answers.check(QUERIES[name], db.arrow(QUERIES[name].sql), expected[name])
