import pytest
from scheduling.slurm.harness import Desk, local_cluster


@pytest.fixture(scope="package")
def narrow_cluster():
    with local_cluster("MaxArraySize=4") as cluster:
        yield cluster


@pytest.fixture
def slurm(narrow_cluster):
    """Four CPUs, four fake GPUs, and arrays of at most four jobs."""
    yield narrow_cluster
    narrow_cluster.clear()


@pytest.fixture
def desk(tmp_path, slurm):
    return Desk(tmp_path, slurm.env)
