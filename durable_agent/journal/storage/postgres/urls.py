"""Turning the PostgreSQL URLs of other drivers, and of libpq itself, into one that SQLAlchemy can give to psycopg."""

import re
from urllib.parse import unquote

from sqlalchemy import URL, make_url

from durable_agent.checks import require

_HOSTS = re.compile(r"(?P<before>postgres[\w+]*://(?:[^:/]*(?::[^@]*)?@)?)(?P<hosts>[^/?@]*)(?P<after>[/?].*)?")
_RENAMED = {"database": "dbname", "timeout": "connect_timeout"}
"""The options of asyncpg and pg8000 that libpq has under another name."""
_IGNORED = {
    "async_fallback",
    "command_timeout",
    "max_cacheable_statement_size",
    "max_cached_statement_lifetime",
    "prepared_statement_cache_size",
    "statement_cache_size",
    "tcp_keepalive",
}
"""The options that only tune those drivers. Any other unknown one may be about TLS, so libpq gets to refuse it."""
_SSL_SWITCH = {"true": "require", "false": "disable"}


def parse(text: str) -> URL:
    """Parse a URL like `make_url`, but also read libpq's `host1:5432,host2:5433` and `%2Fsocket%2Ffolder`.

    SQLAlchemy takes those only as the options `host` and `port`, so they are moved there.
    """
    found = _HOSTS.fullmatch(text)
    if not found or not re.search("[,%]", found["hosts"]):
        return make_url(text)
    servers = [make_url(f"postgresql://{server}") for server in found["hosts"].split(",")]
    url = make_url(found["before"] + (found["after"] or ""))
    options = {"host": ",".join(unquote(server.host or "") for server in servers)}
    if any(server.port for server in servers):
        options["port"] = ",".join(str(server.port or "") for server in servers)
    return url.set(query={**options, **url.query})


def for_psycopg(url: URL) -> URL:
    """Return a psycopg URL with the same server, database and TLS settings, whichever driver it was written for."""
    translated: dict[str, str] = {}
    kept = {}
    for name, values in url.normalized_query.items():
        if (options := _in_libpq_terms(name, values[-1])) is None:
            kept[name] = url.query[name]
        else:
            translated |= options
    for name in translated.keys() & kept.keys():
        require(translated[name] == kept[name], f"The journal's {name}", "given once in its URL", kept[name])
    query = translated | kept

    # libpq uses a single port for all hosts, while SQLAlchemy wants one for each.
    hosts, port = query.get("host"), query.get("port", str(url.port or ""))
    if isinstance(hosts, str) and "," in hosts and isinstance(port, str) and port.isdecimal():
        query["port"] = ",".join(port for _ in hosts.split(","))
    return url.set(drivername="postgresql+psycopg", query=query)


def has_several_hosts(url: URL) -> bool:
    return any("," in ",".join(url.normalized_query.get(name, ())) for name in ("host", "hostaddr"))


def _in_libpq_terms(name: str, value: str) -> dict[str, str] | None:
    """Return the libpq options that replace another driver's option, or None if it needs no translation."""
    if name in _IGNORED:
        return {}
    if name in _RENAMED:
        return {_RENAMED[name]: value}
    if name == "ssl":
        return {"sslmode": _SSL_SWITCH.get(value.lower(), value.replace("_", "-"))}
    if name == "direct_tls" and value.lower() in ("true", "false"):
        return {"sslnegotiation": "direct"} if value.lower() == "true" else {}
    if name == "unix_sock":
        folder, _, port = value.rpartition("/.s.PGSQL.")
        is_socket = folder and port.isdecimal()
        require(is_socket, "The journal's unix_sock", "a path like /var/run/postgresql/.s.PGSQL.5432", value)
        return {"host": folder, "port": port}
    return None
