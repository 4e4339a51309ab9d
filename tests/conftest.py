import pytest

pytest.register_assert_rewrite("tests.harness")

from bench.cluster import Cluster  # noqa: E402
from tests.harness import find_binary, scratch_client  # noqa: E402
from tests.writing import second_frontend  # noqa: E402


@pytest.fixture(scope="session")
def binary():
    return find_binary()


@pytest.fixture(scope="session")
def cluster(binary, tmp_path_factory):
    """A frontend and three datanodes, shared by every test that kills nothing."""
    with Cluster(binary, tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def frontends(cluster):
    """The shared cluster, and a second frontend of it."""
    with second_frontend(cluster) as other:
        yield [cluster, other]


@pytest.fixture
def own_cluster(binary, tmp_path):
    """A cluster that the test may kill or damage."""
    with Cluster(binary, tmp_path) as cluster:
        yield cluster


@pytest.fixture
def db(cluster):
    with scratch_client(cluster) as client:
        yield client


@pytest.fixture(scope="module")
def module_db(cluster):
    """As `db`, for tables that all the tests of a file read."""
    with scratch_client(cluster) as client:
        yield client


@pytest.fixture
def events(db):
    """The table `events`: 30 rows with `a` from 0 to 29, ten on each datanode."""
    db.execute("""
        CREATE TABLE events (a INT, others STRING,)
          PARTITION BY RANGE (a) (
            PARTITION p0 VALUES LESS THAN (10),
            PARTITION p1 VALUES LESS THAN (20),
            PARTITION p2 VALUES LESS THAN MAXVALUE,)
    """)
    db.execute("INSERT INTO events SELECT n, concat('row ', n) FROM generate_series(0, 29) n")
