"""The process behind `pooldeck up` and `pooldeck demo`."""

import argparse
import os

from pooldeck import lifetime
from pooldeck.errors import PooldeckError, exit_with_one_line
from pooldeck_server.serving import listening


def run(options: argparse.Namespace) -> None:
    listener = listening.claim(options.host, options.port)

    import django

    # Whatever Django project the user's shell is set up for, this one is ours.
    os.environ["DJANGO_SETTINGS_MODULE"] = "pooldeck_server.settings"
    django.setup()
    del os.environ["DJANGO_SETTINGS_MODULE"]

    from django.db import DatabaseError

    from pooldeck_server.serving import server, startup

    try:
        startup.migrate()
    except DatabaseError as error:
        raise PooldeckError(
            f"Cannot use the database in POOLDECK_HOME ({error}). Check its disk, or restore it."
        ) from None
    server.serve(listener, server.ServeOptions(not options.no_agent, not options.no_browser, options.quiet))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pooldeck_server")
    parser.add_argument("host")
    parser.add_argument("port", type=int)
    for flag in ("--no-agent", "--no-browser", "--quiet"):
        parser.add_argument(flag, action="store_true")
    lifetime.end_with_parent()
    with exit_with_one_line():
        run(parser.parse_args())


if __name__ == "__main__":
    main()
