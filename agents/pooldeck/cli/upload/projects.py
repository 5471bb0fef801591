"""Adds the local projects of an environment to an upload, such as the other members of a workspace."""

from pooldeck.cli.upload import selection
from pooldeck.cli.upload.selection import Upload
from pooldeck.errors import PooldeckError
from pooldeck.protocol.environments import PROJECT_FILES, place_in_upload


def add(upload: Upload, projects: list[str]) -> None:
    """Each project is a path from the upload's root. Raise an error if one could not be installed from the upload."""
    for project in sorted(projects, key=len):
        prefix = "" if project == "." else f"{place_in_upload(project)}/"
        if any(prefix + name in upload.files for name in PROJECT_FILES):
            continue
        if why := next(filter(None, (upload.why_missing(prefix + name) for name in PROJECT_FILES)), ""):
            raise PooldeckError(
                f"Nothing was submitted. The environment installs the project in {project}, which is left out: {why}. "
                f"Add `!{project}` to .pooldeckignore."
            )
        own = selection.select(upload.root / project)
        for name in ("files", "links", "sizes", "left_out"):
            getattr(upload, name).update({prefix + path: value for path, value in getattr(own, name).items()})
        upload.notices += own.notices
        if project.startswith(".."):
            upload.notices.append(f"The environment installs the project in {project}, so a copy of it is sent too.")
    selection.require_within_limits(upload)
