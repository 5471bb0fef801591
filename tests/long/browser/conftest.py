from tests.support.browsing import browser, visit  # noqa: F401
