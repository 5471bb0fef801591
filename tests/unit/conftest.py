import pynvml
import pytest

from tests.support.driver import FakeDriver, card
from tests.support.fake_driver.fake_nvml import FakeLibrary


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """A fake driver with two cards, for this process and those that it starts."""
    driver = FakeDriver(tmp_path, [card(0), card(1)])
    monkeypatch.setattr(pynvml, "nvmlLib", FakeLibrary(driver.path))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name in ("PYTHONPATH", "FAKE_NVML_STATE"):
        monkeypatch.setenv(name, driver.env[name])
    return driver
