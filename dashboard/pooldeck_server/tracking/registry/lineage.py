"""Builds the graph around a version: what its run was made from, and what has been made with it."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from django.urls import reverse

from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.tracking.registry import selectors
from pooldeck_server.tracking.registry.models import Version
from pooldeck_server.tracking.runs.models import Run

# The graph goes this many runs back and forth, and shows this many neighbours of each node.
DEPTH, NEIGHBOURS, NODES = 3, 12, 120
_WIDTH, _HEIGHT, _GAP_X, _GAP_Y = 170, 46, 44, 12


@dataclass
class Graph:
    caller: Caller
    nodes: dict[str, dict[str, Any]] = field(default_factory=dict)
    edges: set[tuple[str, str]] = field(default_factory=set)
    is_cut: bool = False

    def _add(self, key: str, column: int, kind: str, label: str, path: str = "") -> str:
        self.nodes.setdefault(key, {"id": key, "column": column, "kind": kind, "label": label, "path": path})
        return key

    def _first(self, rows: Any) -> list[Any]:
        found = list(rows[: NEIGHBOURS + 1])
        most = NEIGHBOURS if len(self.nodes) < NODES else 0
        self.is_cut |= len(found) > most
        return found[:most]

    def add_version(self, version: Version, column: int) -> str:
        entry = version.entry
        return self._add(
            f"version/{version.pk}",
            column,
            entry.kind,
            str(version),
            reverse("version", args=[entry.pk, version.number]),
        )

    def add_origin(self, version: Version, column: int, depth: int) -> None:
        """Another project's runs, code and parameters stay hidden, even where it shares an entry."""
        if version.run_number is None:
            return
        key, is_own = f"run/{version.run_number}", self.caller.role_in(version.entry.project_id)
        is_there = is_own and Run.objects.filter(pk=version.run_number).exists()
        label = (
            f"#{version.run_number} {version.run_title}{'' if is_there else ' (deleted)'}"
            if is_own
            else "In another project"
        )
        self._add(key, column - 1, "run", label, reverse("run", args=[version.run_number]) if is_there else "")
        self.edges.add((key, f"version/{version.pk}"))
        if is_own and not depth and (version.code_id or version.commit):
            path = reverse("run-code", args=[version.run_number]) if is_there else ""
            path = path or (reverse("api:version-code", args=[version.pk]) if version.code_id else "")
            self.edges.add((self._add("code", column - 2, "code", version.commit[:10] or "Uploaded folder", path), key))
        if is_own and not depth and version.lock:
            label, path = version.lock.environment.name, reverse("lock", args=[version.lock_id])
            self.edges.add((self._add("lock", column - 2, "environment", label, path), key))
        for used in self._first(selectors.versions(self.caller).filter(outputs=version)):
            is_new = f"version/{used.pk}" not in self.nodes
            self.edges.add((self.add_version(used, column - 2), key))
            if is_new and depth + 1 < DEPTH:
                self.add_origin(used, column - 2, depth + 1)

    def add_users(self, version: Version, column: int, depth: int) -> None:
        visible = Run.objects.filter(self.caller.sees("project_id"), pk__in=version.uses.values("run"))
        for run in self._first(visible.exclude(pk=version.run_number or 0).select_related("flow").order_by("-pk")):
            key = self._add(f"run/{run.pk}", column + 1, "run", f"#{run.pk} {run.title}", reverse("run", args=[run.pk]))
            self.edges.add((f"version/{version.pk}", key))
            for made in self._first(selectors.versions(self.caller).filter(run=run, inputs=version)):
                is_new = f"version/{made.pk}" not in self.nodes
                self.edges.add((key, self.add_version(made, column + 2)))
                if is_new and depth + 1 < DEPTH:
                    self.add_users(made, column + 2, depth + 1)

    def laid_out(self) -> dict[str, Any]:
        columns = defaultdict(list)
        for node in self.nodes.values():
            columns[node["column"]].append(node)
        height = max(map(len, columns.values())) * (_HEIGHT + _GAP_Y)
        for column, nodes in columns.items():
            for row, node in enumerate(nodes):
                top = (height - len(nodes) * (_HEIGHT + _GAP_Y)) // 2 + row * (_HEIGHT + _GAP_Y)
                node |= {"x": (column - min(columns)) * (_WIDTH + _GAP_X), "y": top}
        ends = ((self.nodes[start], self.nodes[end]) for start, end in sorted(self.edges))
        curves = [
            _curve(one["x"] + _WIDTH, one["y"] + _HEIGHT // 2, other["x"], other["y"] + _HEIGHT // 2)
            for one, other in ends
        ]
        width = (max(columns) - min(columns) + 1) * (_WIDTH + _GAP_X) - _GAP_X
        ordered = sorted(self.nodes.values(), key=lambda node: node["column"])
        return {"nodes": ordered, "curves": curves, "width": width, "height": height - _GAP_Y, "is_cut": self.is_cut}


def _curve(x: int, y: int, to_x: int, to_y: int) -> str:
    return f"M{x} {y}C{x + _GAP_X // 2} {y} {to_x - _GAP_X // 2} {to_y} {to_x} {to_y}l-5 -3m5 3l-5 3"


def around(caller: Caller, version: Version) -> Graph:
    graph = Graph(caller)
    graph.add_version(version, 0)
    graph.add_origin(version, 0, 0)
    graph.add_users(version, 0, 0)
    return graph
