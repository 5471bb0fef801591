"""Creates and hashes tokens. A prefix tells people and secret scanners what each token is for."""

import hashlib
import secrets
from enum import StrEnum


class Prefix(StrEnum):
    USER = "pdu_"
    SIGN_IN = "pds_"
    JOIN = "pdj_"
    NODE = "pdn_"
    TASK = "pdt_"
    RUNNER = "pdr_"
    REPORT = "pdl_"


def new(prefix: Prefix) -> str:
    return prefix + secrets.token_hex(24)


def digest(token: str) -> str:
    # 192 random bits cannot be guessed, so a slow hash would add nothing.
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def stored_form(token: str) -> dict[str, str]:
    return {"digest": digest(token), "hint": token[:8]}
