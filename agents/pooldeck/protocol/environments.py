"""The formats of declarations, locks and nodes' build reports. docs/internals/protocol.md describes them."""

import dataclasses
import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, Dict, List, Optional

from pooldeck.errors import PooldeckError
from pooldeck.protocol import limits

LOCK_FORMAT = 1
REQUIREMENTS, CONDA, PYPROJECT, DECORATORS, IMAGE = KINDS = (
    "requirements",
    "conda",
    "pyproject",
    "decorators",
    "image",
)
PYPI = "pypi"

FILE_BYTES = limits.MIB
FILES = 100
PACKAGES = 5000
LOCK_BYTES = 16 * limits.MIB
BUILD_LOG_CHARS = limits.MIB
ORIGIN_CHARS = 300
IMAGE_CHARS = 500
PROJECTS = 200

# A built environment's Python also loads the folders that this variable names.
SITE_VARIABLE = "POOLDECK_SITE_FOLDERS"
# In a built project, this stands for the folder of the task that will use it.
WORK_DIR_MARK = b"@POOLDECK_WORK_DIR@"
PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
OUTSIDE_PROJECTS = ".pooldeck-projects"

_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_HOST = r"[A-Za-z0-9][A-Za-z0-9.-]*(?::\d+)?"
_IMAGE = rf"(?:{_HOST}/)?{_PART}(?:/{_PART})*(?::\w[\w.-]{{0,127}})?(?:@sha256:[0-9a-f]{{64}})?"


@dataclass(frozen=True)
class Index:
    url: str
    # "extra" is searched beside the default index, and "default" replaces it. "explicit" serves only the packages that
    # `sources` assigns to it. "links" is a page or folder of files, as for pip's --find-links.
    role: str = "extra"
    # Whether the index is a page or folder of files. Unlike a "links" index, such a one can be named in `sources`.
    is_flat: bool = False


@dataclass(frozen=True)
class Declaration:
    kind: str
    name: str
    # A version prefix such as 3.11, or a PEP 440 specifier.
    python: str = ""
    conda: List[str] = field(default_factory=list)
    channels: List[str] = field(default_factory=list)
    # PEP 508 requirements, or bare URLs.
    pypi: List[str] = field(default_factory=list)
    constraints: List[str] = field(default_factory=list)
    overrides: List[str] = field(default_factory=list)
    # The keys of `hashes` and `sources` are package names.
    hashes: Dict[str, List[str]] = field(default_factory=dict)
    sources: Dict[str, str] = field(default_factory=dict)
    indexes: List[Index] = field(default_factory=list)
    # Options for pip, such as --pre.
    options: List[str] = field(default_factory=list)
    # Local projects. Their dependencies are locked, and they are installed from each run's code.
    folders: List[str] = field(default_factory=list)
    variables: Dict[str, str] = field(default_factory=dict)
    image: str = ""
    # "poetry" if the pyproject.toml is written for Poetry.
    dialect: str = ""
    files: Dict[str, str] = field(default_factory=dict)
    notices: List[str] = field(default_factory=list)
    # The file's location, which tells apart environments that have the same name.
    origin: str = ""
    # The project's own lock, from which the packages are taken without solving.
    lock_file: str = ""
    lock_sha256: str = ""
    # The folder of the pyproject.toml, and its chosen extras and groups. These are set only beside `lock_file`.
    project_folder: str = ""
    extras: List[str] = field(default_factory=list)
    # Local projects that are installed or read, but whose dependencies are listed elsewhere.
    own_projects: List[str] = field(default_factory=list)
    # uv's settings for building from source, as under [tool.uv].
    build_settings: Dict[str, Any] = field(default_factory=dict)

    @property
    def lock_name(self) -> str:
        return PurePath(self.lock_file).name


@dataclass(frozen=True)
class Target:
    """The platform that a lock is made for, with the oldest versions among the machines that will use it."""

    platform: str
    glibc: str = ""
    cuda: str = ""
    python: str = ""


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    # "conda" or "pypi".
    kind: str
    # The URL of the package's channel or index.
    source: str
    url: str
    sha256: str = ""
    size_bytes: Optional[int] = None
    build: str = ""
    commit: str = ""
    # Anything else that the installer needs.
    details: Dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Lock:
    # A hash of the declaration and the solver's settings.
    fingerprint: str
    target: Target
    python: str = ""
    packages: List[Package] = field(default_factory=list)
    # Locks of release 0.1.0 have these in place of `projects`. They are put on the task's PYTHONPATH.
    import_paths: List[str] = field(default_factory=list)
    variables: Dict[str, str] = field(default_factory=dict)
    # The conda pins that were taken from PyPI.
    from_pypi: List[str] = field(default_factory=list)
    image: str = ""
    notices: List[str] = field(default_factory=list)
    format: int = LOCK_FORMAT
    # The local projects to install, relative to the folder that was submitted.
    projects: List[str] = field(default_factory=list)
    # The version for a project that would read its own from git.
    project_version: str = ""
    build_settings: Dict[str, Any] = field(default_factory=dict)

    @property
    def key(self) -> str:
        """Return a hash that is the same for all locks that install the same files."""
        files = sorted(
            [one.kind, one.name, one.sha256 or one.url, one.commit, one.details.get("subdirectory", "")]
            for one in self.packages
        )
        settings = [self.build_settings] if self.build_settings else []
        return digest([self.target.platform, self.python.split(".")[:2], files, self.image, *settings])

    @property
    def projects_digest(self) -> str:
        return digest([self.projects, self.project_version]) if self.projects else ""

    @property
    def has_own_python(self) -> bool:
        return any(package.kind == CONDA for package in self.packages)


@dataclass(frozen=True)
class BuildReport:
    """A node's report on a build's progress. It is safe to send twice."""

    id: str
    # "build", "pull" or "bake".
    kind: str
    # "running", "completed", "failed" or "cancelled".
    state: str
    # The position in the build's log at which `text` begins.
    offset: int = 0
    text: str = ""
    error: str = ""


@dataclass(frozen=True)
class Probe:
    """What torch reports about itself when it is imported with a task's GPUs."""

    torch: str = ""
    cuda: str = ""
    gpus: int = 0
    error: str = ""


def digest(content: Any) -> str:
    content = dataclasses.asdict(content) if dataclasses.is_dataclass(content) else content  # type: ignore[arg-type]
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:20]


def projects_key(lock_key: str, projects_digest: str, code_sha256: str) -> str:
    """Return the name under which a node keeps the built projects of one upload."""
    return digest([lock_key, projects_digest, code_sha256])


def place_in_upload(project: str) -> str:
    """Return where a local project is in a run's code. One from outside the submitted folder is put in a subfolder."""
    parts = project.split("/")
    return "/".join([OUTSIDE_PROJECTS, *("_" if one == ".." else one for one in parts)]) if ".." in parts else project


def is_image(text: str) -> bool:
    return len(text) <= IMAGE_CHARS and bool(re.fullmatch(_IMAGE, text, re.ASCII))


def registry_of(image: str) -> str:
    host, slash, _ = image.partition("/")
    return host if slash and (re.search("[.:]", host) or host == "localhost") else ""


def clean_image(text: str) -> str:
    image = re.sub("^(docker|https?)://", "", text.strip())
    if not is_image(image):
        raise PooldeckError(
            f"{image.rpartition('@')[2][:80]!r} is no image name. One looks like pytorch/pytorch:2.4.0-cuda12.1-"
            f"cudnn9-runtime, in lower case before the tag, and has up to {IMAGE_CHARS} characters."
        )
    return image
