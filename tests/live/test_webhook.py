import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest
from live.helpers import TIMEOUT_SECONDS, run_http_server, wait_until

from edgefsl.live.settings import WebhookSettings
from edgefsl.live.sinks import webhook
from edgefsl.live.sinks.base import QUEUE_LENGTH


@pytest.fixture
def endpoint(stack, monkeypatch):
    """A sink, and a server that responds with `statuses` and then with 200. None closes the connection."""
    endpoint = SimpleNamespace(statuses=[], posts=[], responding=threading.Event())
    endpoint.responding.set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            endpoint.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["sequence"])
            endpoint.headers = self.headers
            endpoint.responding.wait()
            if status := endpoint.statuses.pop(0) if endpoint.statuses else 200:
                self.send_response(status)
                self.end_headers()

    monkeypatch.setattr(webhook, "generate_backoff_delays", lambda _: itertools.repeat(0))
    url = f"http://me:hunter2@127.0.0.1:{stack.enter_context(run_http_server(Handler))}/hunter2"
    endpoint.sink = webhook.WebhookSink(WebhookSettings(url=url, headers={"X-Key": "k"}))
    endpoint.sink.start()
    return endpoint


def send_events(endpoint, numbers):
    for number in numbers:
        endpoint.sink.send_event({"event": "label", "sequence": number})


def drain_sink(endpoint):
    endpoint.sink.request_shutdown()
    assert endpoint.sink.wait_until_drained(TIMEOUT_SECONDS)


def test_transient_failures_are_retried_in_order(endpoint, caplog):
    endpoint.statuses += [503, None, 429]
    send_events(endpoint, [1, 2])
    drain_sink(endpoint)
    assert (endpoint.posts, endpoint.sink.delivered_count, endpoint.sink.dropped_count) == ([1, 1, 1, 1, 2], 2, 0)
    assert (endpoint.headers["X-Key"], endpoint.headers["Authorization"]) == ("k", "Basic bWU6aHVudGVyMg==")
    assert "answered 503" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("statuses", [[404], [302], [500] * 9])
def test_an_undeliverable_event_is_counted_and_the_next_is_sent(endpoint, statuses):
    endpoint.statuses += statuses
    send_events(endpoint, [1, 2])
    drain_sink(endpoint)
    assert (endpoint.posts, endpoint.sink.delivered_count, endpoint.sink.dropped_count) == (
        [1] * len(statuses) + [2],
        1,
        1,
    )


def test_a_full_queue_drops_the_oldest(endpoint):
    endpoint.responding.clear()
    send_events(endpoint, [0])
    wait_until(lambda: endpoint.posts)
    send_events(endpoint, range(1, QUEUE_LENGTH + 51))
    assert endpoint.sink.dropped_count == 50
    endpoint.responding.set()
    wait_until(lambda: len(endpoint.posts) > 1)
    endpoint.sink.discard_pending_events()
    drain_sink(endpoint)
    assert endpoint.posts[:2] == [0, 51]
    assert endpoint.sink.delivered_count + endpoint.sink.dropped_count == QUEUE_LENGTH + 51


@pytest.mark.parametrize(
    "url", ["http://me:hunter2@127.0.0.1/hunter2?key=hunter2#hunter2", "http://hunter2:123/x@127.0.0.1/"]
)
def test_the_sink_name_has_no_part_of_a_credential(url):
    assert "hunter2" not in webhook.WebhookSink(WebhookSettings(url=url)).name
