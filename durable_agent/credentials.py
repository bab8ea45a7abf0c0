"""What counts as a secret, and so is neither shown nor stored."""

import re
from typing import Any

_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|(^|_)(pwd|pin|dsn)$|_(token|auth)$"
    r"|(^|_)(api|access|private|signing|auth|license|encryption)_?key"
)
_SECRET_IF_LONG = ("token", "key", "auth")
"""These also name a currency, a column or a method, as in token="USDC"."""
_SECRET_TEXT = re.compile(
    r"://[^/\s@]*:[^/\s]*@|(?i:\b(password|pwd|secret|token|api_?key|sig)=|^bearer\s)"
    r"|^([rs]k[-_]|gh[pousr]_|xox[a-z]-|AKIA|AIza|eyJ)\S{12}|^-----BEGIN"
)


def is_secret(name: str, value: Any) -> bool:
    """Of the value of a parameter or a field with this name."""
    if hasattr(value, "get_secret_value"):
        return True
    if value is None or isinstance(value, bool):
        return False
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|-", "_", name).lower()
    is_named = _SECRET_NAME.search(words) or (words in _SECRET_IF_LONG and len(str(value)) > 5)
    return bool(is_named or _SECRET_TEXT.search(str(value)))
