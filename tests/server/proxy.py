"""A TCP proxy on loopback, between a browser and a test's own server, that injects network faults."""

import re
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress

_REQUEST_LINE = re.compile(rb"(?:GET|POST|PUT|PATCH|DELETE) /\S*")


class FaultyProxy:
    """Each `*_pattern` is a regular expression for the start of a request line, or None for no request."""

    def __init__(self, server_port):
        self.server_port, self.url = server_port, None
        self.lost_request_pattern = self.lost_reply_pattern = self.held_request_pattern = None
        self.idle_timeout = None  # seconds without a byte from the server, after which a connection is closed
        self.requests = []  # every request line, whatever became of it

    def count_requests(self, pattern):
        return sum(bool(re.match(pattern, request)) for request in self.requests)

    def relay_connection(self, client):
        last_request = [""]

        def relay_requests():
            with suppress(OSError):
                while data := client.recv(1 << 16):
                    if request_line := _REQUEST_LINE.match(data):
                        last_request[0] = request_line[0].decode()
                        self.requests.append(last_request[0])
                    while _matches(self.held_request_pattern, last_request[0]):
                        time.sleep(0.01)
                    if _matches(self.lost_request_pattern, last_request[0]):
                        break
                    upstream.sendall(data)
                upstream.shutdown(socket.SHUT_RDWR)

        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server_port)) as upstream:
            upstream.settimeout(self.idle_timeout)
            threading.Thread(target=relay_requests, daemon=True).start()
            while (data := upstream.recv(1 << 16)) and not _matches(self.lost_reply_pattern, last_request[0]):
                client.sendall(data)
        with suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def serve_connections(self):
        class Handler(socketserver.BaseRequestHandler):
            handle = lambda handler: self.relay_connection(handler.request)  # noqa: E731

        class Server(socketserver.ThreadingTCPServer):
            daemon_threads, request_queue_size = True, 64

        with Server(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            self.url = f"http://127.0.0.1:{server.server_address[1]}/"
            yield self
            self.held_request_pattern = None
            server.shutdown()


def _matches(pattern, request):
    return pattern is not None and re.match(pattern, request)
