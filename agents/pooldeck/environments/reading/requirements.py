"""Reads pip's requirements files. `packaging` parses each requirement, and this module parses the options."""

import argparse
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from pooldeck.environments.credentials import expand_variables
from pooldeck.environments.reading import frozen
from pooldeck.environments.reading.text import Unreadable, quote_for_error, read_text
from pooldeck.protocol import environments
from pooldeck.protocol.environments import Declaration, Index

LINE_CHARS = 100_000
_URL = re.compile(r"[a-z][a-z0-9+]*://", re.IGNORECASE)
_ARCHIVES = (".whl", ".tar.gz", ".zip", ".tar.bz2", ".tgz")
_INDEX_ROLES = {"index_url": "default", "extra_index_url": "extra", "find_links": "links"}
_PASSED_ON = ("--trusted-host", "--no-binary", "--only-binary")
_WITHOUT_EFFECT = ("--config-settings", "--global-option", "--install-option", "--use-feature")


class _Options(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False)
        lettered = ("-r --requirement", "-c --constraint", "-e --editable", "-i --index-url", "-f --find-links")
        for names in (*lettered, "--extra-index-url", "--hash", *_PASSED_ON, *_WITHOUT_EFFECT):
            self.add_argument(*names.split(), action="append", default=[])
        for flag in ("--pre", "--no-index", "--prefer-binary", "--require-hashes", "--no-build-isolation"):
            self.add_argument(flag, action="store_true")

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


_OPTIONS = _Options()


def read(path: Path) -> Declaration:
    if frozen.is_conda_export(text := read_text(path)):
        return frozen.read_conda_export(path, text)
    declared = Declaration(environments.REQUIREMENTS, "")
    Reader(declared, path).add_file(path, is_constraint=False)
    return declared


def _parse_options(flags: str) -> argparse.Namespace:
    try:
        return _OPTIONS.parse_args(shlex.split(flags))
    except ValueError as error:
        raise ValueError(f"{str(error)[:4000].rstrip('.')}. Correct or remove that option.") from None


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    parts: list[str] = []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        line = re.split(r"(?:^|\s)#", line, maxsplit=1)[0].strip()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            # A tool that appends a one-byte newline to a UTF-16 file leaves half a character.
            if (joined := " ".join(parts).strip()) not in ("", "\ufffd"):
                yield number - len(parts) + 1, joined
            parts = []


def checked_requirement(text: str) -> Requirement:
    try:
        return Requirement(text)
    except (InvalidRequirement, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        if re.match(r"[\w.\[\]-]+\s*=[^=]", text):
            cause = "= is no operator; pip needs ==, and one package on each line"
        elif odd := re.search(r"[^\x20-\x7e\t]", text):
            cause = f"it holds the character U+{ord(odd[0]):04X}. Type the line again, and save the file as UTF-8"
        raise ValueError(f"{quote_for_error(text)} is no requirement: {cause}.") from None


class Reader:
    """Adds the lines of requirements files to a declaration, and follows their includes."""

    def __init__(self, declared: Declaration, top: Path) -> None:
        self._declared, self._top = declared, top
        self._open: list[Path] = []
        self._seen: set[tuple[Path, bool]] = set()

    def add_file(self, path: Path, is_constraint: bool) -> None:
        real = path.resolve()
        if real in self._open:
            raise ValueError(f"{path.name} includes itself. Remove this line.")
        if (real, is_constraint) in self._seen:
            return
        if len(self._seen) >= environments.FILES:
            raise ValueError(f"more than {environments.FILES} files are included. Join some of them.")
        self._seen.add((real, is_constraint))
        text = self._declared.files[os.path.relpath(path, self._top.parent)] = read_text(path)
        self._open.append(real)
        for number, line in _logical_lines(text):
            self.add_line(path, number, line, is_constraint)
        self._open.pop()

    def add_line(self, path: Path, number: int | None, line: str, is_constraint: bool = False) -> None:
        try:
            if len(line) > LINE_CHARS:
                raise ValueError(f"it is over {LINE_CHARS:,} characters. Put each package on a line of its own.")
            line = expand_variables(line)
            text, *flags = re.split(r"(?:^|\s)(?=--?[a-zA-Z])", line, maxsplit=1)
            options = _parse_options(flags[0] if flags else "")
            if text.strip():
                self._add_requirement(path, text.strip(), options.hash, is_constraint)
            self._apply(path, options, is_constraint)
        except ValueError as error:
            raise Unreadable(path, number, str(error)) from None

    def _apply(self, path: Path, options: argparse.Namespace, is_constraint: bool) -> None:
        declared = self._declared
        for names, constrains in ((options.requirement, is_constraint), (options.constraint, True)):
            for name in names:
                if _URL.match(name):
                    raise ValueError(
                        f"{quote_for_error(name)} is not on this machine. Save it beside the file, and include that."
                    )
                if not (path.parent / name).is_file():
                    raise ValueError(
                        f"it includes {quote_for_error(name)}, which is not there. Add that file, or remove the line."
                    )
                self.add_file(path.parent / name, constrains)
        for target in options.editable:
            self._add_requirement(path, target, [], is_constraint)
        for name, role in _INDEX_ROLES.items():
            for url in getattr(options, name):
                index = Index(index_url(path.parent, url), role)
                declared.indexes.extend([index] if index not in declared.indexes else [])
        for flag in (*_PASSED_ON, *_WITHOUT_EFFECT):
            for value in getattr(options, flag[2:].replace("-", "_")):
                if flag in _PASSED_ON:
                    declared.options.append(f"{flag}={value}")
                else:
                    declared.notices.append(f"{flag} has no effect here.")
        declared.options.extend(["--pre"] * options.pre + ["--no-index"] * options.no_index)

    def _add_requirement(self, path: Path, text: str, hashes: list[str], is_constraint: bool) -> None:
        declared = self._declared
        if not (text := frozen.portable(text, declared.notices)):
            return
        if _URL.match(text):
            egg = re.search(r"[#&]egg=([\w.\[\],-]+)&?", text)
            declared.pypi.append(f"{egg[1]} @ {text.replace(egg[0], egg[0][0]).rstrip('#&')}" if egg else text)
        elif "@" not in text and (re.match(r"[.~/]|[\w.-]+/", text) or text.lower().endswith(_ARCHIVES)):
            add_local(declared, path.parent, text)
        else:
            name = canonicalize_name(checked_requirement(text).name)
            (declared.constraints if is_constraint else declared.pypi).append(text)
            if hashes:
                declared.hashes.setdefault(name, []).extend(one.lower().removeprefix("sha256:") for one in hashes)


def index_url(folder: Path, text: str) -> str:
    """Turn a path that is relative to `folder` into a URL, because the solver runs in another folder."""
    return text if _URL.match(text) else (folder / text).resolve().as_uri()


def add_local(declared: Declaration, folder: Path, text: str) -> None:
    name, bracket, extras = text.partition("[")
    try:
        place = (folder / Path(name).expanduser()).resolve()
    except RuntimeError:
        # After an interrupted uninstall, `pip freeze` lists names such as ~orch, which look like home folders.
        raise ValueError(
            f"{quote_for_error(text)} is neither a package nor a folder. Correct or remove that line."
        ) from None
    if name.lower().endswith(_ARCHIVES):
        declared.pypi.append(place.as_uri())
    else:
        declared.folders.append(f"{place}{bracket}{extras}")
