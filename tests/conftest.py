import os
import shutil
import signal
import ssl
import sys

import pytest
from hypothesis import settings

from pooldeck.node.agent import own_cgroup
from tests import ROOT
from tests.support.packages import Packages
from tests.support.services import new_database
from tests.support.site import Site

pytest_plugins = [
    "tests.support.fixtures",
    "tests.support.accounts",
    "tests.support.accessibility",
    "tests.support.browsing",
    "tests.support.fake_engine",
    "tests.support.lock_rules",
]

LEFT_OUT = """\
scripts/test --services      PostgreSQL, Redis, several servers and the TLS proxy
scripts/test --engines       real Kubernetes, Slurm, YARN and systemd
scripts/test --gpu           a real GPU
scripts/test --long          Metaflow, most pages, AWS, containers, environments, trainers, backups, slow faults
scripts/test tests/install   clean installs"""
# `scripts/test --services` sets these variables.
POSTGRES, REDIS = os.environ.get("TEST_DATABASE_URL"), os.environ.get("TEST_REDIS_URL")

# A shell that starts pytest with `&` ignores SIGINT, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the files named *_long.py, and no others")
    parser.addoption("--services", action="store_true", help="run only the tests that depend on the database's kind")


def pytest_ignore_collect(collection_path, config):
    """Collect either the quick files or the long ones. Pytest always collects a path on its command line."""
    if config.option.services:
        return None
    is_other_length = collection_path.name.startswith("test_") and _is_long(collection_path) != config.option.long
    return is_other_length or collection_path == ROOT / "tests/services" or None


def pytest_collection_modifyitems(config, items):
    def keep(is_wanted):
        config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
        items[:] = filter(is_wanted, items)

    if config.option.services:
        keep(_depends_on_the_database)
    elif not POSTGRES:
        keep(lambda item: not item.get_closest_marker("postgres_only"))
    if "memory" not in own_cgroup.places():
        keep(lambda item: not item.get_closest_marker("cgroups_v1"))


def _is_long(path):
    return path.name.endswith("_long.py")


def _depends_on_the_database(item):
    if item.get_closest_marker("sqlite_only") or item.path.parent.name == "compatibility":
        return False
    uses_orm = item.get_closest_marker("django_db") or "django_db_setup" in item.fixturenames
    is_marked = item.get_closest_marker("services") or item.path.parent.name == "services"
    return bool(is_marked or (uses_orm and not _is_long(item.path)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Turn a skipped test into a failure in CI, which must have Chromium, root and every other requirement."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI skips nothing, but: {report.longrepr[2]}"
    return report


def pytest_terminal_summary(terminalreporter, config):
    skipped = terminalreporter.stats.get("skipped", [])
    is_usual = config.args_source == config.ArgsSource.TESTPATHS and not (config.option.long or config.option.services)
    if skipped or is_usual:
        terminalreporter.section("not run")
    if is_usual:
        terminalreporter.line(LEFT_OUT)
    for report in skipped:
        terminalreporter.line(f"{report.nodeid}: {report.longrepr[2].removeprefix('Skipped: ')}")


@pytest.fixture(scope="session")
def migrated_database(tmp_path_factory):
    """Migrate one database, which each test's server copies to save time."""
    shared = {"POOLDECK_DATABASE_URL": new_database(POSTGRES)} if POSTGRES else {}
    site = Site(tmp_path_factory.mktemp("template"), **shared)
    manage = ROOT / "manage.py"
    assert site.spawn([sys.executable, manage, "migrate"]).wait() == 0
    return shared.get("POOLDECK_DATABASE_URL") or site.home / "server" / "pooldeck.sqlite3"


def prepared_site(folder, database, **variables):
    if POSTGRES:
        return Site(
            folder, POOLDECK_DATABASE_URL=new_database(POSTGRES, database), POOLDECK_REDIS_URL=REDIS, **variables
        )
    site = Site(folder, **variables)
    (site.home / "server").mkdir(mode=0o700, parents=True)
    shutil.copy(database, site.home / "server")
    return site


def closed_cleanly(site):
    """Stop the site's processes, and fail if any of them printed a traceback."""
    site.close()
    for path in site.outputs.values():
        assert "Traceback" not in path.read_text(), path.read_text()


@pytest.fixture
def new_site(tmp_path, migrated_database):
    """Return a site whose server has not started. The test fails if any of its processes prints a traceback."""
    site = prepared_site(tmp_path, migrated_database)
    yield site
    closed_cleanly(site)


@pytest.fixture
def site(new_site):
    """Return a real server, without nodes, that belongs to one test."""
    return new_site.start_server()


@pytest.fixture
def tls_site(new_site):
    """Return a real server on loopback, with the certificate that it would make for a network."""
    making = "from pooldeck_server.site.process import tls; tls.files_for('0.0.0.0')"
    (new_site.home / "server").mkdir(parents=True, exist_ok=True)
    assert new_site.spawn([sys.executable, "-c", making]).wait() == 0
    new_site.verify = ssl.create_default_context(cafile=(path := new_site.home / "server/tls.pem"))
    return new_site.start_server("--certificate", path)


@pytest.fixture(scope="module")
def lab(tmp_path_factory, migrated_database):
    """Share a server and one CPU node in pool "lab" within a test file. Tests must leave both as they found them."""
    site = prepared_site(tmp_path_factory.mktemp("lab"), migrated_database)
    try:
        site.start_server().start_agent()
        yield site
    finally:
        closed_cleanly(site)


@pytest.fixture(scope="module")
def tracker(tmp_path_factory, migrated_database):
    """Share a server without nodes within a test file. Tests may only add runs to it."""
    site = prepared_site(tmp_path_factory.mktemp("tracker"), migrated_database)
    try:
        yield site.start_server()
    finally:
        closed_cleanly(site)


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    served = Packages(tmp_path_factory.mktemp("packages")).stock()
    yield served
    served.close()
