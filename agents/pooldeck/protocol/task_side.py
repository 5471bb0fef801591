"""Decides which of this package's files are sent to training environments."""

# These need a newer Python and third-party packages.
_LEFT_OUT = (
    "pooldeck/node/agent/",
    "pooldeck/node/slurm/",
    "pooldeck/node/shared_jobs.py",
    "pooldeck/node/entries.py",
    "pooldeck/cli/",
    "pooldeck/environments/",
    "pooldeck/importing/",
    "pooldeck/cron.py",
    "pooldeck/lifetime.py",
)


def is_task_side(path: str) -> bool:
    return not path.startswith(_LEFT_OUT)
