"""Refusals that every edge turns into a status and one line."""

from pooldeck.errors import PooldeckError


class Refused(PooldeckError):
    status = 400
    code = "refused"

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code or self.code


class Forbidden(Refused):
    status = 403
    code = "forbidden"


class NotFound(Refused):
    status = 404
    code = "not_found"


class Conflict(Refused):
    status = 409
    code = "conflict"


def status_of(error: PooldeckError) -> int:
    return error.status if isinstance(error, Refused) else Refused.status
