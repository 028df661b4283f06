"""Running uvicorn on a background thread."""

import ipaddress
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import ifaddr
import uvicorn

from edgefsl.errors import InputError
from edgefsl.live.monitor import Monitor
from edgefsl.live.settings import ConsoleSettings
from edgefsl.server.app import attach_console_state, create_app
from edgefsl.server.token import load_token

_MAX_CONNECTIONS = 200
_SHUTDOWN_TIMEOUT_SECONDS = 5.0  # for requests in progress, such as an enrollment
_CONTAINER_INTERFACE_PREFIXES = ("docker", "br-", "veth")


@contextmanager
def run_server(monitor: Monitor, settings: ConsoleSettings) -> Iterator[list[str]]:
    """Serve the API of `monitor` until the block exits. Yield the console's URLs, with the token if one is required."""
    with _open_listener(settings.host, settings.port) as listener:
        host, port = listener.getsockname()[:2]
        allowed_hosts, token = list(settings.allowed_hosts), None
        # An allowed host is a proxy's name, which exposes a loopback address too.
        if not ipaddress.ip_address(host).is_loopback or allowed_hosts or settings.token_file:
            gallery_path = monitor.recognizer.gallery.path
            token = load_token(settings.token_file or gallery_path.with_name(f"{gallery_path.name}.token"))
            allowed_hosts.append(settings.host)
        state = attach_console_state(monitor)
        config = uvicorn.Config(
            create_app(monitor, state, token, allowed_hosts),
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,  # it would record the token in the query string
            lifespan="off",
            ws="none",
            server_header=False,
            limit_concurrency=_MAX_CONNECTIONS,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), name="server", daemon=True)
        thread.start()
        try:
            query = f"?token={token}" if token else ""
            yield [f"http://{url_host}:{port}/{query}" for url_host in _list_url_hosts(host)]
        finally:
            monitor.stop()
            server.should_exit = True
            thread.join(_SHUTDOWN_TIMEOUT_SECONDS)
            for recording in list(state.recordings.values()):
                recording.close()
            state.warning_cache.close(_SHUTDOWN_TIMEOUT_SECONDS)


def _open_listener(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or "not a host name").split(" (while")[0]
        raise InputError(f"cannot listen on {host}, port {port}: {reason}. Try another --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # avoids a 40 ms delayed ACK per response
    return listener


def _list_url_hosts(bound_host: str) -> list[str]:
    """Return the URL hosts that reach a socket bound to the IP address `bound_host`."""
    address = ipaddress.ip_address(bound_host)
    if not address.is_unspecified:
        return [f"[{bound_host}]" if address.version == 6 else bound_host]
    interface_addresses = _list_interface_addresses() if address.version == 4 else []
    return ["localhost", *(interface_addresses or [socket.gethostname()])]


def _list_interface_addresses() -> list[str]:
    """Return this machine's IPv4 addresses, except those of loopback and container interfaces."""
    return [
        str(address.ip)
        for adapter in ifaddr.get_adapters()
        if not adapter.nice_name.startswith(_CONTAINER_INTERFACE_PREFIXES)
        for address in adapter.ips
        if address.is_IPv4 and not ipaddress.ip_address(str(address.ip)).is_loopback
    ]
