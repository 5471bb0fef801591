import contextlib

import pytest

from tests.conftest import closed_cleanly
from tests.support.browsing import browser  # noqa: F401
from tests.support.services import SECRET_KEY, Postgres, Redis
from tests.support.site import Site


class Install:
    """Servers that share a database and a Redis of their own, which a test may kill."""

    def __init__(self, folder, postgres, redis):
        self.folder, self.postgres, self.redis, self.sites = folder, postgres, redis, []
        self.settings = {
            "POOLDECK_DATABASE_URL": postgres.url,
            "POOLDECK_REDIS_URL": redis.url,
            "POOLDECK_SECRET_KEY": SECRET_KEY,
        }
        (folder / "files").mkdir()

    def site(self, **changes):
        site = Site(self.folder / f"site-{len(self.sites)}", **self.settings | changes)
        (site.home / "server").mkdir(parents=True)
        (site.home / "server/blobs").symlink_to(self.folder / "files")
        self.sites.append(site)
        return site


@pytest.fixture
def install(tmp_path):
    with (
        contextlib.closing(Postgres()) as postgres,
        contextlib.closing(Redis()) as redis,
        contextlib.ExitStack() as sites,
    ):
        made = Install(tmp_path, postgres, redis)
        yield made
        for site in made.sites:
            sites.callback(closed_cleanly, site)
