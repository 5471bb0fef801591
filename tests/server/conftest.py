import pytest

from tests.support.cluster import Cluster


@pytest.fixture
def cluster(db):
    return Cluster()


@pytest.fixture(autouse=True)
def stored_files(settings, tmp_path):
    """Gives the content of each file in the server's store, which is empty for each test."""
    settings.BLOB_DIR = tmp_path / "blobs"
    return lambda: sorted(path.read_bytes() for path in settings.BLOB_DIR.rglob("*") if path.is_file())
