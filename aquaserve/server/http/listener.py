"""The listening socket."""

import os
import socket

from aquaserve.config.settings import ServerConfig
from aquaserve.system.errors import UserError

IDLE_SECONDS = 120  # for a kept-alive connection, an upload, and a client that takes none of what we send


def listen(config: ServerConfig) -> socket.socket:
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


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
