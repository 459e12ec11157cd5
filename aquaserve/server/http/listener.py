"""The listening socket."""

import errno
import os
import socket
from pathlib import Path
from urllib.parse import quote

from aquaserve.config.settings import ServerConfig
from aquaserve.system.errors import UserError

IDLE_SECONDS = 120  # for a kept-alive connection, an upload, and a client that takes none of what we send


def listen(config: ServerConfig) -> socket.socket:
    if config.uds:
        return _listen_on_file(config.uds)
    if not 0 <= config.port <= 65535:
        raise UserError(f"The port must be from 0 to 65535, not {config.port}.")
    refusal = f"Cannot listen on {config.host} port {config.port}"
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        address = socket.getaddrinfo(config.host, config.port, family, socket.SOCK_STREAM)[0][4]
        dual = config.host == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server(address, family=family, dualstack_ipv6=dual)
    except (socket.gaierror, UnicodeError):
        raise UserError(f"{refusal}: the host is not known.") from None
    except OSError as error:
        raise UserError(f"{refusal}: {os.strerror(error.errno or 0).lower()}.") from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Connections inherit this, so the kernel drops a client that has stopped reading, at no cost per token.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, IDLE_SECONDS * 1000)
    return listener


def _listen_on_file(path: Path) -> socket.socket:
    """Takes the place of a socket that a server left behind, but of no other file."""
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()
        return socket.create_server(str(path), family=socket.AF_UNIX)
    except OSError as error:
        cause = os.strerror(error.errno).lower() if error.errno else "the path is too long for a socket"
        raise UserError(f"Cannot listen on {path}: {cause}.") from None


def url_of(listener: socket.socket, config: ServerConfig) -> str:
    scheme = "https" if config.ssl_certfile else "http"
    if config.uds:
        return f"{scheme}+unix://{quote(str(config.uds.absolute()), safe='')}"
    host, port = listener.getsockname()[:2]
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
