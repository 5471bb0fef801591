import psutil
import pytest

from tests.support.limits import SPARE_BYTES


@pytest.fixture(scope="module")
def capped(lab):
    """Return a real server with little memory to spare. Its run 1 has the metric `a`."""
    lab.wait_for(lab.submit("import pooldeck; pooldeck.init().log({'a': 1})"), "completed")
    server = psutil.Process(lab.server.pid)
    server.rlimit(psutil.RLIMIT_DATA, [server.memory_info().data + SPARE_BYTES] * 2)
    return lab
