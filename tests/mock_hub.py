"""A model hub on loopback that serves the real weights of `fast`, at a limited rate, and records downloads."""

import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from huggingface_hub import hf_hub_download

from edgefsl.hub import clamp_hub_timeout
from edgefsl.models.pretrained.hub_weights import MOBILENET


@contextmanager
def run_mock_hub(seconds=0.2):
    """Yield the server, with its `url` and the requested paths in `downloads`. A download takes about `seconds`."""
    clamp_hub_timeout()
    weights = Path(hf_hub_download(MOBILENET.repository, "model.safetensors", revision=MOBILENET.revision)).read_bytes()

    class HubRequestHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            if not self.path.endswith("model.safetensors"):
                return self.send_error(404)
            self.send_response(200)
            for header in {
                "ETag": MOBILENET.sha256,
                "X-Repo-Commit": MOBILENET.revision,
                "Content-Length": len(weights),
            }.items():
                self.send_header(*header)
            self.end_headers()
            return True

        def do_GET(self):
            if self.do_HEAD():
                server.downloads.append(self.path)
                with suppress(ConnectionError):
                    for start in range(0, len(weights), 1 << 20):
                        self.wfile.write(weights[start : start + (1 << 20)])
                        time.sleep(seconds / 15)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler) as server:
        server.url, server.downloads = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
