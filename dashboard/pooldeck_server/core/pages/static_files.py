"""Puts a version into the addresses of static files, so that browsers can keep them without asking again."""

import functools
import hashlib
from pathlib import Path

from django.conf import settings
from django.contrib.staticfiles.storage import StaticFilesStorage


@functools.cache
def version() -> str:
    """All of our files share one version, because scripts and styles refer to each other by relative paths."""
    digest = hashlib.sha256()
    for path in sorted(Path(settings.STATICFILES_DIRS[0]).rglob("*.*")):
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:12]


class VersionedStorage(StaticFilesStorage):
    def url(self, name: str | None) -> str:
        is_ours = not settings.DEBUG and (name or "").startswith(("css/", "js/", "vendor/"))
        return super().url(f"{version()}/{name}" if is_ours else name)
