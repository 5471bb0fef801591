"""Which packages are shipped to training environments."""

from pathlib import Path

import pooldeck
from pooldeck.protocol.task_side import is_task_side


def test_training_environments_get_only_task_side_code():
    root = Path(pooldeck.__file__).parent
    packages = [path.parent.relative_to(root).as_posix() for path in root.rglob("__init__.py")]
    left_out = {name for name in packages if not is_task_side(f"pooldeck/{name}/__init__.py")}
    assert {name for name in left_out if str(Path(name).parent) not in left_out} == {
        "cli",
        "environments",
        "importing",
        "node/agent",
        "node/slurm",
    }
