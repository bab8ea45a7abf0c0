"""Who is calling. A real service puts its own sign-in here."""

import hmac
import os
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Account:
    name: str
    tenant: str
    role: Literal["customer", "supervisor"]


ACCOUNTS = [
    Account("customer-1", "north", "customer"),
    Account("customer-2", "north", "customer"),
    Account("supervisor", "north", "supervisor"),
    Account("customer-1", "south", "customer"),
    Account("supervisor", "south", "supervisor"),
]


def issue_tokens(secret_file: Path) -> dict[str, Account]:
    """Tokens come from a secret made at the first start, so they outlive a restart and none is in the source."""
    with open(secret_file, "a+b", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        if not file.tell():
            file.write(secrets.token_bytes(32))
    secret = secret_file.read_bytes()
    return {hmac.new(secret, repr(account).encode(), "sha256").hexdigest()[:32]: account for account in ACCOUNTS}
