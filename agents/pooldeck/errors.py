import sys
from contextlib import contextmanager
from typing import Iterator


class PooldeckError(Exception):
    """A failure whose message, one line with the next step, is all that the user needs."""


@contextmanager
def exit_with_one_line() -> Iterator[None]:
    """Around a program's main function."""
    try:
        yield
    except PooldeckError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"{error}. Check that path's permissions and free space, or set POOLDECK_HOME elsewhere.")
    except KeyboardInterrupt:
        sys.exit(130)
