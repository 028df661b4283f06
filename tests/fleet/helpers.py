import io
import json
import zipfile
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

from live.helpers import run_http_server, wait_until

from edgefsl.gallery.archive import write_export


def get_content_id(gallery):
    return gallery.read_snapshot().content_id


def build_export(gallery, **index_changes):
    """Return the export of `gallery`, with `index_changes` applied to its gallery.json."""
    write_export(gallery, original_file := io.BytesIO())
    with zipfile.ZipFile(original_file) as original, zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in original.namelist():
            data = original.read(name)
            archive.writestr(name, json.dumps(json.loads(data) | index_changes) if name == "gallery.json" else data)
    return file.getvalue()


def wait_for_polls(follower, poll_count=2):
    """Wait for `poll_count` more polls. The first may have started already, so the second sees an earlier change."""
    expected_count = follower.poll_count + poll_count
    wait_until(lambda: follower.poll_count >= expected_count)


@contextmanager
def run_file_server():
    """Yield a server that answers with its `response`: (status, headers, body). A header of None is omitted."""
    server = SimpleNamespace(response=(404, {}, b""), requests=[], download_count=0)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = server.response
            server.requests.append(f"{self.requestline}\n{self.headers}")
            if "ETag" in headers and headers["ETag"] == self.headers["If-None-Match"]:
                status, body = 304, b""
            has_body = self.command == "GET" and status == 200
            server.download_count += has_body
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in ({"Content-Length": len(body)} | headers).items():
                    if value is not None:
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body if has_body else b"")

        do_HEAD = do_GET

    with run_http_server(Handler) as port:
        server.url = f"http://127.0.0.1:{port}/gallery.zip"
        yield server
