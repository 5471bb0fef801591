"""Reads pyproject.toml in the forms of PEP 621, uv and Poetry. Like pip, it leaves out development groups."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from pooldeck.environments import specs
from pooldeck.environments.reading import project_files
from pooldeck.environments.reading.requirements import add_local, checked_requirement, index_url
from pooldeck.environments.reading.text import Unreadable, line_of, quote_for_error, read_text
from pooldeck.protocol import environments
from pooldeck.protocol.environments import Declaration, Index

Table = dict[str, Any]
_LINUX = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
_BUILD_SETTINGS = (
    *("no-build-isolation", "no-build-isolation-package", "extra-build-dependencies", "extra-build-variables"),
    *("config-settings", "config-settings-package", "build-constraint-dependencies", "dependency-metadata"),
)


def lists_dependencies(path: Path) -> bool:
    content = project_files.read_toml(path)
    return "project" in content or "poetry" in content.get("tool", {})


def read(path: Path, extras: list[str], lock: Path | None = None) -> Declaration:
    text = read_text(path)
    content = project_files.parse_toml(path, text)
    try:
        return _Project(path, text, content, [canonicalize_name(extra) for extra in extras], lock).declared()
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        # Any table may contain a value of the wrong type, which raises one of these errors.
        cause = str(error) if isinstance(error, ValueError) else f"a value has the wrong form ({error})"
        quoted = re.search(r"'([^']+)'", cause)
        raise Unreadable(path, quoted and line_of(text, quoted[1]), f"{cause.rstrip('.')}.") from None


def _with_workspace(own: Table, root: Path) -> Table:
    """Return a member's settings. It takes them from its workspace, but may add sources and indexes."""
    shared = project_files.read_toml(root / project_files.PYPROJECT)["tool"]["uv"]

    def from_root(source: Any) -> Any:
        if isinstance(source, list):
            return list(map(from_root, source))
        return source | {"path": str(root / source["path"])} if "path" in source else source

    sources = {name: from_root(source) for name, source in shared.get("sources", {}).items()} | own.get("sources", {})
    inherited = {key: value for key, value in shared.items() if key not in ("package", "conflicts", "workspace")}
    return own | inherited | {"sources": sources, "index": [*own.get("index", []), *shared.get("index", [])]}


class _Project:
    def __init__(self, path: Path, text: str, content: Table, extras: list[str], lock: Path | None) -> None:
        self._path, self._extras, self._lock = path, extras, lock
        self._folder = path.absolute().parent.resolve()
        self._has_build_system = "build-system" in content
        self._project: Table = content.get("project", {})
        self._uv: Table = content.get("tool", {}).get("uv", {})
        root = project_files.workspace_of(self._folder)[0]
        if root != self._folder:
            self._uv = _with_workspace(self._uv, root)
        self._poetry: Table = content.get("tool", {}).get("poetry", {})
        self._groups: Table = content.get("dependency-groups", {})
        self._offered: set[str] = set()
        self._declared = Declaration(environments.PYPROJECT, "", files={path.name: text})
        if not (self._project or self._poetry or self._groups or "workspace" in self._uv):
            raise ValueError("it has neither [project] nor [tool.poetry]. Name the file that lists the dependencies")

    def declared(self) -> Declaration:
        declared = self._declared
        if "dependencies" in self._project.get("dynamic", []) and "dependencies" not in self._poetry:
            declared.folders.append(f"{self._path.parent.resolve()}[{','.join(self._extras)}]".removesuffix("[]"))
            self._offered.update(self._extras)
        self._add_standard()
        python = self._add_poetry() if self._poetry else ""
        self._add_uv()
        if unknown := [extra for extra in self._extras if extra not in self._offered]:
            raise ValueError(
                f"it has no extra or group {unknown[0]}. It has: {', '.join(sorted(self._offered)) or 'none'}"
            )
        if self._is_package and not any(one.partition("[")[0] == str(self._folder) for one in declared.folders):
            declared.own_projects.append(str(self._folder))
        if self._lock:
            declared.extras.extend(self._extras)
        elif self._offered and not self._extras:
            declared.notices.append(
                f"Extras and groups are left out: {', '.join(sorted(self._offered))}. To add one, name the file as "
                f'"{self._path.name}[{min(self._offered)}]".'
            )
        python = self._project.get("requires-python", python)
        SpecifierSet(python)
        return replace(declared, python=python.strip(), dialect="poetry" if self._poetry else "")

    @property
    def _is_package(self) -> bool:
        """Return whether the project's own tool would install it."""
        if self._poetry:
            return bool(self._poetry.get("package-mode", True))
        return bool(self._uv.get("package", self._has_build_system and self._project))

    def _add_standard(self) -> None:
        lists = {**self._groups, **self._project.get("optional-dependencies", {})}
        named: Table = {canonicalize_name(name): entries for name, entries in lists.items()}
        self._offered |= named.keys()
        waiting = [self._project.get("dependencies", []), *(named.pop(one, []) for one in self._extras)]
        for entries in waiting:
            if not isinstance(entries, list):
                raise ValueError(f"{quote_for_error(entries)} must be a list, in square brackets")
            for entry in entries:
                if isinstance(entry, dict):
                    waiting.append(named.pop(canonicalize_name(entry["include-group"]), []))
                elif canonicalize_name((found := checked_requirement(entry)).name) == canonicalize_name(
                    self._project.get("name", "")
                ):
                    waiting += [named.pop(canonicalize_name(extra), []) for extra in sorted(found.extras)]
                else:
                    self._declared.pypi.append(entry.strip())

    def _add_uv(self) -> None:
        declared, uv = self._declared, self._uv
        declared.build_settings.update({key: uv[key] for key in _BUILD_SETTINGS if uv.get(key)})
        self._offered |= {"dev"} if self._lock and "dev-dependencies" in uv else set()
        for conflict in uv.get("conflicts", []):
            clashing = [name for one in conflict if (name := one.get("extra") or one.get("group")) in self._extras]
            if len(clashing) > 1:
                raise ValueError(f"{' and '.join(clashing)} are declared to conflict. Choose one")
        for key, into in (
            ("constraint-dependencies", declared.constraints),
            ("override-dependencies", declared.overrides),
        ):
            into.extend(str(checked_requirement(entry)) for entry in uv.get(key, []))
        named = {index.get("name"): self._url(index["url"]) for index in uv.get("index", [])}
        for name, choices in uv.get("sources", {}).items():
            source = next(filter(self._applies, choices if isinstance(choices, list) else [choices]), None)
            if source and "index" in source:
                self._pin(name, source["index"], named)
            elif source:
                self._relocate(canonicalize_name(name), source)
        for index in uv.get("index", []):
            is_flat = index.get("format") == "flat"
            role = "links" if is_flat else "default" if index.get("default") else "extra"
            self._add_index(self._url(index["url"]), "explicit" if index.get("explicit") else role, is_flat)
        for key, role in (("index-url", "default"), ("extra-index-url", "extra"), ("find-links", "links")):
            for url in [urls] if isinstance(urls := uv.get(key, []), str) else urls:
                self._add_index(self._url(url), role)
        declared.options.extend(["--pre"] if uv.get("prerelease") == "allow" else [])

    def _url(self, given: Any) -> str:
        return index_url(self._path.parent, str(given))

    def _applies(self, source: Table) -> bool:
        condition = source.get("extra") or source.get("group")
        is_chosen = not condition or canonicalize_name(condition) in self._extras
        return is_chosen and ("marker" not in source or Marker(source["marker"]).evaluate(_LINUX))

    def _pin(self, package: str, index: str, named: dict[Any, str]) -> None:
        if index not in named:
            raise ValueError(
                f"{package} is to come from {quote_for_error(index)}, but no index has that name. Declare it"
            )
        if (name := canonicalize_name(package)) in map(specs.pypi_name, self._declared.pypi):
            self._declared.sources[name] = named[index]

    def _add_index(self, url: str, role: str, is_flat: bool = False) -> None:
        if role != "explicit" or url in self._declared.sources.values():
            self._declared.indexes.append(Index(url, role, is_flat))

    def _relocate(self, name: str, source: Table) -> None:
        """Make a dependency come from the git repository, URL or folder that `source` names."""
        pypi = self._declared.pypi
        for text in [text for text in pypi if specs.pypi_name(text) == name]:
            pypi.remove(text)
            found = checked_requirement(text)
            extras = f"[{','.join(sorted(found.extras))}]" if found.extras else ""
            if "path" in source:
                add_local(self._declared, self._path.parent, source["path"] + extras)
                continue
            if not source.keys() & {"git", "url"}:
                if (member := project_files.member_named(self._folder, name)) is None:
                    raise ValueError(f"{quote_for_error(name)} is no member of the workspace. List it under `members`")
                self._declared.folders.append(f"{member}{extras}")
                continue
            url = source.get("url") or f"git+{source['git'].removeprefix('git+')}"
            url += "".join(f"@{source[key]}" for key in ("rev", "tag", "branch") if key in source)
            url += f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
            pypi.append(f"{name}{extras} @ {url}" + (f" ; {found.marker}" if found.marker else ""))

    def _add_poetry(self) -> str:
        """Add Poetry's dependencies and sources, and return the Python versions that the project allows."""
        from poetry.core.constraints.version import parse_constraint
        from poetry.core.version.helpers import format_python_constraint

        poetry = self._poetry
        wanted = dict(poetry.get("dependencies", {}))
        python = parse_constraint(str(wanted.pop("python", "*")))
        groups: Table = {
            canonicalize_name(name): one.get("dependencies", {}) for name, one in poetry.get("group", {}).items()
        }
        extras: Table = {canonicalize_name(name): packages for name, packages in poetry.get("extras", {}).items()}
        self._offered |= groups.keys() | extras.keys()
        opted = {canonicalize_name(name) for extra in self._extras for name in extras.get(extra, [])}
        named = {one["name"].lower(): str(one["url"]) for one in poetry.get("source", []) if "url" in one}
        for name, given in [*wanted.items(), *(pair for one in self._extras for pair in groups.get(one, {}).items())]:
            for choice in given if isinstance(given, list) else [given]:
                self._add_poetry_dependency(name, choice, named, canonicalize_name(name) in opted)
        for source in poetry.get("source", []):
            if "url" in source:
                self._add_index(str(source["url"]), "explicit" if source.get("priority") == "explicit" else "extra")
        return "" if python.is_any() else format_python_constraint(python).replace(" ", "")

    def _add_poetry_dependency(self, name: str, choice: Any, named: dict[Any, str], is_opted: bool) -> None:
        from poetry.core.factory import Factory

        declared = self._declared
        table = dict(choice) if isinstance(choice, dict) else {"version": str(choice)}
        if "path" in table:
            return add_local(declared, self._path.parent, table["path"])
        if odd := [extra for extra in table.get("extras", []) if not re.fullmatch(r"\w[\w.-]*", extra)]:
            declared.notices.append(f"{name} has no extra {odd[0]}, which is left out.")
            table["extras"] = [extra for extra in table["extras"] if extra not in odd]
        is_left_out = table.pop("optional", False) and not is_opted
        if is_left_out:
            declared.notices.append(f"{name} is optional, so it is left out unless an extra or group names it.")
        # If [project] lists the dependencies, Poetry's table only says where each package comes from.
        elif "dependencies" not in self._project or name not in self._poetry.get("dependencies", {}):
            dependency = Factory.create_dependency(name, table if table.keys() - {"source"} else "*")
            declared.pypi.append(str(checked_requirement(dependency.to_pep_508())))
        if table.get("source", "pypi").lower() != "pypi":
            source = {name: table["source"].lower()}
            self._pin(name, source[name], named)
            if is_left_out and source[name] in named:
                declared.sources[canonicalize_name(name)] = named[source[name]]
        return None
