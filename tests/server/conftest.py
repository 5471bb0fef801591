import pytest

from tests.support.cluster import Cluster


@pytest.fixture
def cluster(db):
    return Cluster()
