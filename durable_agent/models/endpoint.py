"""Where the OpenAI SDK's requests go, and with which credentials."""

import os
import re
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from durable_agent import credentials
from durable_agent.errors import InvalidInputError, ModelError
from durable_agent.models.pools import NO_KEEP_ALIVE, Pool, client_of

if TYPE_CHECKING:
    from openai import AsyncOpenAI

_OPENAI = "https://api.openai.com/v1"
_NO_KEY = "no-api-key"  # The SDK insists on a key even where the server wants none.


class Endpoint:
    """The address and key of a server, or a user's own client.

    The errors here quote no value, because any of them may hold a credential.
    """

    def __init__(self, base_url: str | None, api_key: str | None, client: "AsyncOpenAI | None") -> None:
        if client is not None:
            from openai import AsyncOpenAI

            if not isinstance(client, AsyncOpenAI):
                raise InvalidInputError(
                    f"client must be an AsyncOpenAI or AsyncAzureOpenAI; got {type(client).__name__}."
                )
            if base_url is not None or api_key is not None:
                raise InvalidInputError("A client has its own base_url and api_key: pass either it or them.")
        self._base_url = None if base_url is None else _checked_url(str(base_url), "base_url")
        self._api_key = None if api_key is None else _checked_key(api_key, "api_key")
        self._given = client

    async def client(self) -> "AsyncOpenAI":
        """Return the SDK client for the running event loop."""
        return await client_of(self, self._build)

    def _build(self, pool: Pool) -> "AsyncOpenAI":
        from openai import AsyncOpenAI

        if self._given is None:
            url = self._base_url or _checked_url(os.getenv("OPENAI_BASE_URL") or _OPENAI, "OPENAI_BASE_URL")
            key = self._api_key
            if not key and _is_trusted(url):
                key = _checked_key(os.getenv("OPENAI_API_KEY", ""), "OPENAI_API_KEY")
            if not key and is_openai(url):
                raise ModelError(
                    "There is no API key for OpenAI. Set OPENAI_API_KEY or pass api_key; "
                    "for a local server, set OPENAI_BASE_URL or pass base_url."
                )
            credentials.remember(key or "")
            key = key or _NO_KEY
            headers = withheld_headers(url, key)
            return AsyncOpenAI(
                base_url=url, api_key=key, default_headers=headers, max_retries=0, http_client=pool.http()
            )
        credentials.remember(self._given.api_key)
        # The SDK uses this class only if it was given no http_client, so replacing it loses none of the user's
        # settings. There is no public way to ask. If these private names go, requests still work, each on a new
        # connection.
        if type(getattr(self._given, "_client", None)).__name__ == "AsyncHttpxClientWrapper":
            return self._given.with_options(max_retries=0, http_client=pool.http())
        return self._given.with_options(max_retries=0, default_headers=NO_KEEP_ALIVE)


def is_openai(url: str) -> bool:
    parts = urlsplit(url)
    # The address may name a region, such as eu.
    return parts.scheme == "https" and f".{parts.hostname}".endswith(".api.openai.com")


def withheld_headers(url: str, key: str) -> dict[str, Any]:
    """Return headers that cancel those which the SDK takes from the environment and would send to any server."""
    from openai import Omit

    if _is_trusted(url):
        return {}
    custom = [line.partition(":")[0].strip() for line in os.getenv("OPENAI_CUSTOM_HEADERS", "").split("\n")]
    names = filter(None, ("OpenAI-Organization", "OpenAI-Project", *custom))
    return {name: f"Bearer {key}" if name.lower() == "authorization" else Omit() for name in names}


def _is_trusted(url: str) -> bool:
    """Return whether the OPENAI_ variables are meant for this address.

    The path must match too, since one gateway may have a path for each provider.
    """
    return is_openai(url) or _root(url).lower() == _root(os.getenv("OPENAI_BASE_URL", "")).lower()


def _root(url: str) -> str:
    return url.strip().rstrip("/").removesuffix("/chat/completions").removesuffix("/responses")


def _checked_url(text: str, field: str) -> str:
    url = _root(text)
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise InvalidInputError(f"{field} must be an http:// or https:// URL, such as http://localhost:11434/v1.")
    return url


def _checked_key(key: object, field: str) -> str:
    if not isinstance(key, str) or not re.fullmatch("[ -~]*", key.strip()):
        raise InvalidInputError(f"{field} must be one line of ASCII text. Copy the key again.")
    return key.strip()
