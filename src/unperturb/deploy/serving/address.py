"""The one socket that a server opens."""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from unperturb.errors import explained


@contextmanager
def reserved(host: str, port: int) -> Iterator[socket.socket]:
    """Bound but not yet listening: a busy port is found before the models load, and no client waits on them."""
    with _explained(host, port):
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0])  # IPv4, if it has both
        listener = socket.socket(family, kind, protocol)
    with listener:
        with _explained(host, port):
            if os.name == "posix":  # allows a quick restart; on Windows it would share a busy port
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        yield listener


def listen(listener: socket.socket) -> str:
    """Start to accept connections, and return the URL."""
    host, port = listener.getsockname()[:2]
    with _explained(host, port):
        listener.listen()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_local(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def _explained(host: str, port: int) -> AbstractContextManager[None]:
    return explained(f"listen on {host!r}, port {port}", UnicodeError)
