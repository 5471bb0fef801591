"""Serves package indexes with tiny wheels, and conda channels with empty packages, on loopback."""

import base64
import functools
import hashlib
import importlib.metadata
import io
import json
import os
import tarfile
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

LOGIN = "ada:s3cr%40t-pass"
# Like the real torch, this fake sees a GPU only if it is a CUDA build and was given one.
TORCH = """
import os, types
__version__ = {version!r}
version = types.SimpleNamespace(cuda={cuda!r})
_count = len(list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))) if version.cuda else 0
cuda = types.SimpleNamespace(is_available=lambda: bool(_count), device_count=lambda: _count)
"""
BACKEND = """
import pathlib, zipfile
def build_wheel(folder, *_, **__):
    top = pathlib.Path.cwd()
    metadata = (top / "PKG-INFO").read_text()
    name, version = (line.split()[1] for line in metadata.splitlines()[1:3])
    info, path = f"{name}-{version}.dist-info", pathlib.Path(folder, f"{name}-{version}-py3-none-any.whl")
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.py", f"BUILT_WITH = {getattr(globals().get('torch'), '__version__', None)!r}")
        wheel.writestr(f"{info}/METADATA", metadata)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path.name
"""


class Packages:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.requests = []
        # The download of a wheel whose name starts with "slow" blocks until this event is set.
        self.allow_slow_downloads = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Handler, self, directory=folder))
        self._server.socket.listen(128)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.allow_slow_downloads.set()
        self._server.shutdown()
        self._server.server_close()

    @property
    def env(self):
        """Return the variables that make installers use only these indexes, whatever this machine's settings are."""
        return {
            **{name: None for name in os.environ if name.startswith(("PIP_", "UV_"))},
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": f"{self.url}/simple",
            "POOLDECK_TORCH_INDEX": f"{self.url}/whl",
            "CONDA_CHANNEL_ALIAS": f"{self.url}/conda",
        }

    def wheel(self, name, version, *requires, index="simple", source="", tag="py3-none-any"):
        """Add a wheel to an index, and return its SHA-256."""
        module, folder = name.replace("-", "_"), self.folder / index / name
        folder.mkdir(parents=True, exist_ok=True)
        info, path = f"{module}-{version}.dist-info", folder / f"{module}-{version}-{tag}.whl"
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        metadata += "".join(f"Requires-Dist: {one}\n" for one in requires)
        files = {
            f"{module}/__init__.py": source or f"__version__ = {version!r}\n",
            f"{info}/METADATA": metadata,
            f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        }
        files[f"{info}/RECORD"] = "".join(f"{one},,\n" for one in [*files, f"{info}/RECORD"])
        with zipfile.ZipFile(path, "w") as archive:
            for one, text in files.items():
                archive.writestr(one, text)
        Path(f"{path}.metadata").write_text(metadata)
        _write_listing(folder)
        return _sha256(path)

    def sdist(self, name, version, *requires, imports="", needs=()):
        """Add a source package whose build runs `imports`. Like flash-attn's, its metadata is of the old kind."""
        folder, top = self.folder / "simple" / name, f"{name}-{version}"
        folder.mkdir(parents=True, exist_ok=True)
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        files = {
            "PKG-INFO": metadata + "".join(f"Requires-Dist: {one}\n" for one in requires),
            "pyproject.toml": build_system(needs),
            "backend.py": f"{imports}\n{BACKEND}",
            f"src/{name}/__init__.py": "",
        }
        with tarfile.open(folder / f"{top}.tar.gz", "w:gz") as archive:
            for one, text in files.items():
                member = tarfile.TarInfo(f"{top}/{one}")
                member.size = len(text.encode())
                archive.addfile(member, io.BytesIO(text.encode()))
        _write_listing(folder)

    def borrow(self, *names):
        """Put packages of this Python on the index, so that real build tools need no other."""
        for name in names:
            found = importlib.metadata.distribution(name)
            folder = self.folder / "simple" / name
            folder.mkdir(parents=True, exist_ok=True)
            path = folder / f"{name.replace('-', '_')}-{found.version}-py3-none-any.whl"
            with zipfile.ZipFile(path, "w") as archive:
                for file in found.files:
                    if ".." not in file.parts and file.suffix != ".pyc" and file.name != "direct_url.json":
                        archive.write(found.locate_file(file), str(file))
            Path(f"{path}.metadata").write_text(found.read_text("METADATA"))
            _write_listing(folder)

    def torch(self, version, variant=""):
        """Add torch, torchvision and torchaudio. Without a variant, this is PyPI's build, which is for CUDA 13."""
        index, full = (f"whl/{variant}", f"{version}+{variant}") if variant else ("simple", version)
        cuda = None if variant == "cpu" else f"{variant[2:-1]}.{variant[-1]}" if variant else "13.0"
        requires = ["filelock", *([] if variant else ["nvidia-cuda-runtime==13.0.96"])]
        self.wheel("torch", full, *requires, index=index, source=TORCH.format(version=full, cuda=cuda))
        for name in ("torchvision", "torchaudio"):
            self.wheel(name, full, f"torch=={version}", "numpy", index=index)

    def conda(self, name, version, *depends, build="0", channel="conda-forge"):
        for subdir in ("noarch", "linux-64"):
            path = self.folder / "conda" / channel / subdir / "repodata.json"
            path.parent.mkdir(parents=True, exist_ok=True)
            content = json.loads(path.read_text()) if path.exists() else {"info": {"subdir": subdir}, "packages": {}}
            if subdir != "noarch":
                file = f"{name}-{version}-{build}.tar.bz2"
                record = {"name": name, "version": version, "build": build, "build_number": int("cuda" in build)}
                sha256 = hashlib.sha256(file.encode()).hexdigest()
                content["packages"][file] = {**record, "depends": depends, "subdir": subdir, "sha256": sha256}
            path.write_text(json.dumps(content))

    def stock(self):
        for name in ("scipy", "scikit-learn", "pandas", "numpy", "filelock", "requests"):
            self.wheel(name, "2.0")
        self.wheel("nvidia-cuda-runtime", "13.0.96")
        self.wheel("accelerate", "1.0", "torch")
        self.torch("2.13.0")
        for version, variant in (("2.5.1", "cu121"), ("2.13.0", "cu126"), ("2.13.0", "cpu")):
            self.torch(version, variant)
            # PyTorch's real indexes carry old copies of other packages too.
            self.wheel("numpy", "1.0", index=f"whl/{variant}")
        self.conda("pip", "25.0", "python")
        self.conda("mkl", "2025")
        for version in ("3.9.19", "3.12.0", "3.13.1"):
            self.conda("python", version)
        for name in ("transformers", "scikit-learn", "pandas", "numpy", "requests"):
            self.conda(name, "2.0", "python")
        self.conda("accelerate", "1.0", "python", "pytorch")
        self.conda("pytorch", "2.5.1", "python", "mkl", "__glibc >=2.17", build="cpu_mkl_0")
        self.conda("pytorch", "2.5.1", "python", "mkl", "__glibc >=2.17", "__cuda >=12", build="cuda120_mkl_0")
        self.conda("pytorch", "2.13.0", "python 3.13.*", "mkl", build="cpu_mkl_0")
        return self


def build_system(needs=()):
    return f'[build-system]\nrequires = {json.dumps(list(needs))}\nbuild-backend = "backend"\nbackend-path = ["."]\n'


def _write_listing(folder):
    links = (
        f'<a href="{one.name.replace("+", "%2B")}#sha256={_sha256(one)}"'
        + ' data-core-metadata="true"' * (one.suffix == ".whl")
        + f">{one.name}</a>\n"
        for one in sorted([*folder.glob("*.whl"), *folder.glob("*.tar.gz")])
    )
    (folder / "index.html").write_text("".join(links))


def _sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


class _Handler(SimpleHTTPRequestHandler):
    def __init__(self, packages, *arguments, **options):
        self._packages = packages
        super().__init__(*arguments, **options)

    def do_GET(self):
        self._packages.requests.append(self.path)
        login = base64.b64encode(LOGIN.replace("%40", "@").encode()).decode()
        if self.path.startswith("/private/") and self.headers["Authorization"] != f"Basic {login}":
            return self.send_error(401)
        if "/slow" in self.path and self.path.endswith(".whl"):
            self._packages.allow_slow_downloads.wait(120)
        return super().do_GET()

    def handle(self):
        try:
            super().handle()
        except ConnectionError:
            self.close_connection = True

    def log_message(self, *_):
        pass
