"""A sink that publishes events and retained state to an MQTT broker."""

import fcntl
import secrets
import ssl
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import unquote, urlsplit

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from edgefsl.errors import InputError
from edgefsl.filesystem import get_cache_directory
from edgefsl.live.events import Event, serialize_event
from edgefsl.live.settings import MqttSettings
from edgefsl.live.sinks.base import Sink
from edgefsl.live.sinks.topics import RetainedTopics
from edgefsl.live.slugs import compute_short_hash

_KEEPALIVE_SECONDS = 15
_MAX_RECONNECT_DELAY_SECONDS = 5
_POLL_INTERVAL_SECONDS = 0.2


class MqttSink(Sink):
    """Events queue while the broker is unreachable. Of the retained state, only the latest is sent on each connection.

    One message is in flight at a time. After a reconnection paho resends unacknowledged messages, and with several
    of them an old state could overwrite a new one.
    """

    kind = "mqtt"

    def __init__(self, settings: MqttSettings, device_name: str) -> None:
        url = urlsplit(settings.url)
        self._host, self._port = url.hostname or "", url.port or (8883 if url.scheme == "mqtts" else 1883)
        super().__init__(f"the MQTT broker at {self._host}:{self._port}")
        self._topics = RetainedTopics(settings, device_name)
        self._broker_payloads: dict[str, str | None] = {}  # what the broker retains, by topic; None if unknown
        self._connected, self._acknowledged = threading.Event(), threading.Event()
        self._status = "online"
        client = self._client = Client(CallbackAPIVersion.VERSION2, client_id=f"edgefsl{secrets.token_hex(8)}")
        if url.username:
            client.username_pw_set(unquote(url.username), url.password and unquote(url.password))
        if url.scheme == "mqtts":
            client.tls_set_context(_create_tls_context(settings))
        client.will_set(self._topics.status_topic, "offline", qos=1, retain=True)
        client.reconnect_delay_set(1, _MAX_RECONNECT_DELAY_SECONDS)
        client.on_connect, client.on_connect_fail = self._handle_connect, self._handle_connect_failure
        client.on_disconnect, client.on_message = self._handle_disconnect, self._handle_message
        client.on_publish = lambda *_: self._acknowledged.set()

    @contextmanager
    def lock_base_topic(self) -> Iterator[None]:
        """Raise InputError if another local process uses the base topic: each would overwrite the other's state."""
        base_topic = self._topics.base_topic
        path = get_cache_directory() / "locks" / f"mqtt-{compute_short_hash(f'{self._host}:{self._port}/{base_topic}')}"
        with ExitStack() as stack:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                fcntl.flock(stack.enter_context(path.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"another edgefsl process publishes under {base_topic} on {self.name}. "
                    "Give each process its own --name, or its own mqtt.topic if that is set."
                ) from None
            except OSError:
                pass  # a read-only or full cache must not prevent the service from starting
            yield

    def start(self) -> None:
        self._client.connect_async(self._host, self._port, _KEEPALIVE_SECONDS)
        self._client.loop_start()
        super().start()

    def send_event(self, event: Event) -> None:
        with self._lock:
            self._topics.apply_event(event)
            if event["event"] == "health":
                self._status = "offline" if event["stalled"] else "online"
        super().send_event(event)

    def _deliver_event(self, event: Event) -> bool:
        if not self._wait_until(self._connected):
            return False
        self._flush_retained_state()
        return self._publish_message(self._topics.events_topic, serialize_event(event), retain=False)

    def _flush_retained_state(self) -> None:
        while self._connected.is_set() and (change := self._pop_retained_change()):
            if not self._publish_message(*change, retain=True):
                return

    def _pop_retained_change(self) -> tuple[str, str] | None:
        """Return the next topic and payload to publish. The status is last, so `online` never precedes the state."""
        with self._lock:
            expected_payloads = self._topics.payloads | {self._topics.status_topic: self._status}
            if self._topics.is_complete:
                for topic in self._broker_payloads.keys() - expected_payloads.keys():
                    del self._broker_payloads[topic]
                    return topic, ""  # an empty payload deletes the retained message
            for topic, payload in expected_payloads.items():
                if self._broker_payloads.get(topic) != payload:
                    self._broker_payloads[topic] = payload
                    return topic, payload
        return None

    def _publish_message(self, topic: str, payload: str, retain: bool) -> bool:
        self._acknowledged.clear()
        self._client.publish(topic, payload, qos=1, retain=retain)
        return self._wait_until(self._acknowledged)

    def _wait_until(self, flag: threading.Event) -> bool:
        """Wait until `flag` is set. Return False if delivery is aborted first."""
        while not flag.wait(_POLL_INTERVAL_SECONDS):
            if self._aborted.is_set():
                return False
        return True

    def _release_resources(self) -> None:
        self._status = "offline"  # the broker discards the last will on a clean disconnect
        self._flush_retained_state()
        self._client.on_disconnect = None
        self._client.disconnect()
        self._client.loop_stop()

    def _handle_connect(self, client: Client, _data: Any, _flags: Any, reason: ReasonCode, _properties: Any) -> None:
        if reason.is_failure:
            self._set_error(f"it refused the connection ({reason}). Check the user name and password.")
            return
        self._set_error(None)
        with self._lock:
            self._broker_payloads = dict.fromkeys(self._broker_payloads)  # a restarted broker may have lost them
        client.subscribe([(topic, 0) for topic in (self._topics.status_topic, *self._topics.zone_topic_filters)])
        self._connected.set()
        self._work_available.set()

    def _handle_connect_failure(self, *_: Any) -> None:
        error = sys.exc_info()[1]  # paho calls this while it handles the exception, but does not pass it
        if isinstance(error, ssl.SSLCertVerificationError):
            self._set_error(f"its certificate is not trusted ({error.verify_message}). Set ca_file to its authority.")
        else:
            self._set_error(f"cannot connect ({getattr(error, 'strerror', None) or 'no answer'}). Trying again.")

    def _handle_disconnect(self, *_: Any) -> None:
        self._connected.clear()
        self._set_error(self.error_message or "the connection was lost. Trying again.")

    def _handle_message(self, _client: Client, _data: Any, message: MQTTMessage) -> None:
        with self._lock:
            if message.topic == self._topics.status_topic:
                if message.payload == b"offline" and self._status == "online" and not message.retain:
                    self._broker_payloads[message.topic] = None  # the delayed last will of a run that lost power
            elif message.retain:
                self._broker_payloads.setdefault(message.topic, None)
        self._work_available.set()


def _create_tls_context(settings: MqttSettings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.ca_file)
        if settings.cert_file:
            context.load_cert_chain(settings.cert_file, settings.key_file, password="")  # never prompt for one
    except OSError as error:
        paths = ", ".join(str(path) for path in (settings.ca_file, settings.cert_file, settings.key_file) if path)
        raise InputError(f"cannot load {paths}: {error.strerror}. MQTT needs PEM files, with no passphrase.") from None
    return context
