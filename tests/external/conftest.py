import pytest

from tests.external.lake import Lake, mounted_cluster
from tests.harness import scratch_client


@pytest.fixture(scope="package")
def shared_cluster(binary, tmp_path_factory):
    with mounted_cluster(binary, tmp_path_factory.mktemp("mounts")) as cluster:
        yield cluster


@pytest.fixture
def db(shared_cluster):
    with scratch_client(shared_cluster) as client:
        yield client


@pytest.fixture
def lake(shared_cluster, db):
    return Lake(shared_cluster, db)
