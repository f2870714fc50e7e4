"""Opens the port. Nothing heavy is imported here, so that a bad address is refused before a model is loaded."""

import ipaddress
import socket

from surgery.support.errors import SurgeryError


def listen(host: str, port: int, has_key: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    except (OSError, UnicodeError):
        raise SurgeryError(f"--host {host!r} is not an address or a known name. Give one such as 127.0.0.1.") from None
    if not has_key and not ipaddress.ip_address(address[0]).is_loopback:
        raise SurgeryError(
            f"--host {host} lets other machines use the model, so it needs a key. Give --api-key, or set "
            "GGUF_ENGINE_API_KEY."
        )
    try:
        listener = socket.create_server(address, family=family, backlog=1024)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise SurgeryError(f"cannot listen on {host}, port {port}: {reason}. Give another --port or --host.") from None
    # Connections inherit this. Without it a token can wait 40 ms for the one before to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # The system would hold megabytes for a client that has stopped reading, and so hide that it has.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"
