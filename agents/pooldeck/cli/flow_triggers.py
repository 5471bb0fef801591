"""Reads `@schedule` and `@trigger_on_finish` from a Metaflow file, without running it."""

import ast
import re
from pathlib import Path
from typing import Any

from pooldeck.environments.reading.text import Unreadable, read_text


def read(path: Path) -> dict[str, Any] | None:
    """Return a schedule's fields, or None if the file has no flow."""
    try:
        classes = [node for node in ast.parse(read_text(path)).body if isinstance(node, ast.ClassDef)]
    except SyntaxError as error:
        raise Unreadable(path, error.lineno, f"{error.msg}.") from None
    for flow in classes:
        steps = [one for member in flow.body for one in getattr(member, "decorator_list", ()) if _name(one) == "step"]
        if steps or "FlowSpec" in map(_name, flow.bases):
            return {
                "name": flow.name,
                **{key: value for one in flow.decorator_list for key, value in _trigger(path, one).items()},
            }
    return None


def _name(node: ast.expr) -> str:
    return ast.unparse(node.func if isinstance(node, ast.Call) else node).rpartition(".")[2]


def _trigger(path: Path, node: ast.expr) -> dict[str, Any]:
    if (name := _name(node)) == "trigger":
        raise Unreadable(path, node.lineno, "@trigger is not supported. Use @trigger_on_finish, or --on-alias.")
    if name not in ("schedule", "trigger_on_finish"):
        return {}
    try:
        given = {one.arg: ast.literal_eval(one.value) for one in getattr(node, "keywords", ())}
    except ValueError:
        raise Unreadable(path, node.lineno, f"write plain values in @{name}, or use --cron or --after-flow.") from None
    if name == "trigger_on_finish":
        flows = [given["flow"]] if given.get("flow") else given.get("flows") or []
        # Metaflow may put a project and a branch before a flow's name.
        return {
            "after_flows": [str(one.get("name") if isinstance(one, dict) else one).rpartition(".")[2] for one in flows]
        }
    usual = (
        "@weekly" if given.get("weekly") else "@hourly" if given.get("hourly") else "@daily" * given.get("daily", True)
    )
    cron = _plain_cron(str(given.get("cron") or usual))
    return {"cron": cron, "timezone": given.get("timezone") or "UTC", "line": node.lineno} if cron else {}


def _plain_cron(text: str) -> str:
    """Convert AWS's form, which ends with a year and counts weekdays from Sunday as 1."""
    fields = text.replace("?", "*").split()
    if len(fields) == 6 and fields[5] == "*":
        fields[4:] = [re.sub(r"(?<![/#])\b[1-7]", lambda day: str(int(day[0]) - 1), fields[4])]
    return " ".join(fields)
