"""Serve the chat on loopback, and print a link for each account."""

import argparse
import logging
import socket
from contextlib import suppress

import uvicorn

from service.app import TOKENS, app

parser = argparse.ArgumentParser(prog="service", description=__doc__)
parser.add_argument("--port", type=int, default=8000, help="0 takes a free one")
port = parser.parse_args().port
try:
    listener = socket.create_server(("127.0.0.1", port))
except (OSError, OverflowError) as error:
    parser.error(f"Port {port} cannot be used: {error}. Choose another with --port.")

for token, account in TOKENS.items():
    # A browser never sends the part after #, so the token stays out of access logs.
    print(f"{account.tenant} {account.name}  http://127.0.0.1:{listener.getsockname()[1]}/#{token}", flush=True)
logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
logging.getLogger("alembic").setLevel(logging.WARNING)
with suppress(KeyboardInterrupt):
    uvicorn.Server(uvicorn.Config(app, access_log=False, timeout_graceful_shutdown=5)).run([listener])
