"""Which of this package's files go to training environments."""

# These need a newer Python, and other packages.
_LEFT_OUT = (
    "pooldeck/agent/",
    "pooldeck/cli/",
    "pooldeck/doctor/",
    "pooldeck/envs/",
    "pooldeck/isc/",
    "pooldeck/browser.py",
    "pooldeck/lifetime.py",
)


def is_task_side(path: str) -> bool:
    return not path.startswith(_LEFT_OUT)
