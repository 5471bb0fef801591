#!/usr/bin/env python
"""Django's command line. `scripts/setup` makes the environment that it needs."""

import os
import sys


def main() -> None:
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "pooldeck_server.settings")
    try:
        from django.core.management import execute_from_command_line

        import pooldeck_server  # noqa: F401
    except ImportError:
        sys.exit("Pooldeck is not installed in this Python. Run: scripts/setup && . .venv/bin/activate")
    execute_from_command_line(sys.argv)


if __name__ == "__main__":
    main()
