"""Reads lists that a tool made of an installed environment, which hold things that only that machine has."""

import re
from pathlib import Path

from pooldeck.environments.reading.text import Unreadable, quote_for_error
from pooldeck.protocol import environments
from pooldeck.protocol.environments import Declaration

_CONDA_LINE = re.compile(r"([\w.-]+)=([\w.+!]+)=([\w.+]+)")
# pip names the folder in which conda's packager built the package.
_OF_CONDA = re.compile(
    r"([\w.-]+) @ file:///(?:.*/(?:work|conda-bld|feedstock_root|build_artifacts|croot|ci\w*)\b|croot).*"
)
# Ubuntu and Debian install these for their own tools. PyPI lacks them, or has other projects under their names.
_OF_THE_SYSTEM = re.compile(
    r"(pkg[-_]resources(?===0\.0\.0)|apturl|brlapi|cloud-init|command-not-found|cupshelpers|dbus-python|defer(?===1\.0\.6)"
    r"|distro-info|language-selector|louis|pycups|pygobject(?===3\.(36\.0|42\.1|48\.2))|python-apt|python-debian|sos"
    r"|screen-resolution-extra|ssh-import-id|systemd-python|ubuntu-[\w-]+|ufw|unattended-upgrades|usb-creator|xkit)"
    r"={2,3}\S+",
    re.IGNORECASE,
)


def portable(text: str, notices: list[str]) -> str:
    """Return a line of `pip freeze` as other machines can install it, or "" if it is left out."""
    if found := _OF_THE_SYSTEM.fullmatch(text):
        notices.append(f"{text} is left out: it is a part of Ubuntu that `pip freeze` lists. Delete that line.")
        return ""
    if (found := _OF_CONDA.fullmatch(text)) and not Path(text.partition("file://")[2].partition("#")[0]).exists():
        raise ValueError(
            f"{found[1]} was installed by conda, so `pip freeze` wrote a folder of conda's builder and no version. In "
            "that environment, run `conda env export > environment.yml` and name that file, or make this one with "
            "`pip list --format=freeze`."
        )
    if found := re.fullmatch(r"([\w.-]+={2,3}[\d.]+)[+-]?(?:ubuntu|build|dfsg|nmu|ds\d)\S*", text):
        notices.append(f"{text} is Ubuntu's own build, so {found[1]} is taken.")
        return found[1]
    return text


def is_conda_export(text: str) -> bool:
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    return bool(lines) and (
        lines[0] == "@EXPLICIT" or all(map(_CONDA_LINE.fullmatch, lines)) or "$ conda create" in text[:300]
    )


def read_conda_export(path: Path, text: str) -> Declaration:
    """Read the output of `conda list --export`. Its builds are of one platform and channel, so they are dropped."""
    conda, pypi, python = [], [], ""
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        if not (found := re.fullmatch(r"([\w.-]+)=([\w.+!]+)(?:=([\w.+]+))?", line)):
            cause = (
                "it lists files for one platform" if line == "@EXPLICIT" else f"{quote_for_error(line)} is no package"
            )
            raise Unreadable(path, number, f"{cause}. Run `conda env export > environment.yml`, and name that file.")
        name, version, build = found.groups()
        python = version if name == "python" else python
        if build == "pypi_0":
            pypi.append(f"{name}=={version}")
        elif not name.startswith("_"):
            # Only torch's build says something that its version does not.
            variant = re.search("cuda|cpu", build or "") if name == "pytorch" else None
            conda.append(f"{name}={version}" + (f"=*{variant[0]}*" if variant else ""))
    notice = f"{path.name} is from `conda list --export`, so it is read as a conda file, without its builds."
    return Declaration(
        environments.CONDA, "", python, conda or ["python"], pypi=pypi, files={path.name: text}, notices=[notice]
    )
