"""Access control. Every request goes to the test's own server, on loopback."""

import socket

import httpx
import ifaddr
import pytest

from edgefsl import InputError
from edgefsl.live.monitor import Monitor
from edgefsl.live.settings import Settings
from edgefsl.server.runner import run_server
from edgefsl.server.security import MAX_IMAGE_BYTES
from edgefsl.server.token import load_token


def test_default_server_binds_loopback_and_rejects_cross_origin_requests(enrolled_recognizer, start_monitor):
    server = start_monitor(console={})
    api = server.api
    assert server.link == f"http://127.0.0.1:{api.base_url.port}/"
    for headers in [
        {"Origin": "http://example.test"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "example.test", "Origin": "http://example.test"},
        {"Host": "127.0.0.1.example.test"},
        {"Host": "["},
    ]:
        assert api.get("/api/picture", headers=headers).status_code == 403, headers
        assert api.delete("/api/classes?name=gear", headers=headers).status_code == 403, headers
    assert "gear" in enrolled_recognizer.classes()
    navigation = api.get("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"})
    assert navigation.status_code == 200
    assert "frame-ancestors 'none'" in navigation.headers["Content-Security-Policy"]
    tunneled = api.get("/api/status", headers={"Host": "localhost:9", "Origin": "http://localhost:9"})  # as through SSH
    assert (tunneled.status_code, tunneled.headers["Cross-Origin-Resource-Policy"]) == (200, "same-origin")


@pytest.mark.parametrize("console", [{"host": "0.0.0.0"}, {"allowed_hosts": ["proxy.test"]}])
def test_exposed_server_requires_the_token_on_every_route(enrolled_recognizer, start_monitor, console, tmp_path):
    server = start_monitor(console=console)
    api, token = server.api, httpx.URL(server.link).params["token"]
    assert token == load_token(tmp_path / "gallery.db.token")
    authorization = {"Authorization": f"Bearer {token}"}
    paths = api.get("/openapi.json", headers=authorization).json()["paths"]
    del paths["/healthz"]
    for path, methods in {**paths, "/": ["get"], "/openapi.json": ["get"]}.items():
        for method in methods:
            assert api.request(method, path).status_code == 401, path
    assert api.get("/healthz").json().keys() == {"status"}
    for invalid_token in ("", "None", "False", "é", token[:-1]):
        assert api.get("/", params={"token": invalid_token}).status_code == 401
    assert api.get("/api/status", headers=authorization | {"Host": "example.test"}).status_code == 403
    assert api.get("/api/status", headers=authorization | {"Origin": "http://example.test"}).status_code == 403
    assert "HttpOnly; SameSite=Strict" in api.get("/", params={"token": token}).headers["Set-Cookie"]
    assert api.get("/api/status").status_code == 200  # authenticated by the cookie


def test_console_urls_omit_loopback_container_and_ipv6_addresses(recognizer, monkeypatch):
    addresses = {"lo": "127.0.0.1", "eth0": "192.0.2.7", "docker0": "192.0.2.8", "wlan0": ("2001:db8::1", 0, 0)}
    adapters = [ifaddr.Adapter(name, name, [ifaddr.IP(address, 24, name)]) for name, address in addresses.items()]
    monkeypatch.setattr(ifaddr, "get_adapters", lambda: adapters)
    settings = Settings(console={"host": "0.0.0.0", "port": 0})
    with run_server(Monitor(recognizer, settings), settings.console) as urls:
        assert [httpx.URL(url).host for url in urls] == ["localhost", "192.0.2.7"]


def test_token_file_is_private_and_validated(tmp_path):
    path = tmp_path / "token"
    token = load_token(path)
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o644)
    assert (load_token(path), path.stat().st_mode & 0o777) == (token, 0o600)
    assert load_token(tmp_path / "other") != token
    path.write_text("")
    with pytest.raises(InputError, match="Delete it"):
        load_token(path)


def test_oversized_body_is_rejected_with_or_without_content_length(enrolled_recognizer, start_monitor):
    api = start_monitor(console={}).api
    with socket.create_connection(("127.0.0.1", api.base_url.port)) as connection:  # sends only the headers
        header = f"Content-Length: {MAX_IMAGE_BYTES + 1}"
        connection.sendall(f"POST /api/photos?name=x HTTP/1.1\r\nHost: localhost\r\n{header}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert api.post("/api/photos?name=x", content=iter([bytes(MAX_IMAGE_BYTES // 100)] * 101)).status_code == 413
    assert api.post("/api/recordings", content=iter([b" " * 200_000])).status_code == 413


def test_port_in_use_is_reported(cli, synthetic_clips):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = cli("serve", "--source", synthetic_clips["gear"], "--port", listener.getsockname()[1])
    assert result.exit_code == 1
    assert "Try another --port" in result.stderr
