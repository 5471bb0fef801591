from pooldeck_server.accounts.models import Project
from pooldeck_server.errors import NotFound
from pooldeck_server.storage.models import Blob


def code(project: Project, sha256: str) -> Blob:
    blob = project.blobs.filter(sha256=sha256).first()
    if blob is None or not blob.path.exists():
        raise NotFound(f"Project {project.name} has no code with that hash. Upload it first.", "no_such_code")
    return blob
