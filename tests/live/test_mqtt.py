"""The MQTT sink, against a real mosquitto broker."""

import getpass
import json
import re
import subprocess
import threading

import jinja2
import pytest
from live.color_detector import draw_frame
from live.helpers import TIMEOUT_SECONDS, Daemon, EventLog, find_free_port, require_executable, wait_until
from paho.mqtt.client import CallbackAPIVersion, Client

from edgefsl import InputError
from edgefsl.live import monitor
from edgefsl.live.settings import MqttSettings
from edgefsl.live.sinks.mqtt import MqttSink
from edgefsl.recognizer.labels import format_label

pytestmark = pytest.mark.usefixtures("enrolled_recognizer")


@pytest.fixture
def start_broker(stack, tmp_path):
    def start_daemon(extra_config=""):
        port, config = find_free_port(), tmp_path / "mosquitto.conf"
        listener = f"listener {port} 127.0.0.1\nallow_anonymous true"
        config.write_text(f"user {getpass.getuser()}\nper_listener_settings true\n{listener}\n{extra_config}\n")
        daemon = Daemon([require_executable("mosquitto"), "-c", config], port).start()
        stack.callback(daemon.kill)
        daemon.url = f"mqtt://127.0.0.1:{port}"
        return daemon

    return start_daemon


class Subscriber:
    def __init__(self, broker, stack):
        self.payloads, self.retained, self.events, self.is_subscribed = {}, set(), EventLog(), False
        self.client = client = Client(CallbackAPIVersion.VERSION2)
        client.on_connect = lambda *_: client.subscribe("#", qos=1)
        client.on_subscribe = lambda *_: setattr(self, "is_subscribed", True)
        client.on_message = self._handle_message
        client.connect("127.0.0.1", broker.port)
        client.loop_start()
        stack.callback(client.disconnect)
        wait_until(lambda: self.is_subscribed)

    def _handle_message(self, _client, _data, message):
        if message.retain:
            self.retained.add(message.topic)
        self.payloads[message.topic] = message.payload.decode()
        if message.topic.endswith("/events"):
            self.events.append(json.loads(message.payload))

    def wait_for_payload(self, topic, text):
        wait_until(
            lambda: text in self.payloads.get(topic, "") and (text or self.payloads.get(topic) == ""),
            lambda: self.payloads,
        )
        return self.payloads[topic]

    def get_sensors(self):
        return {topic: json.loads(text) for topic, text in dict(self.payloads).items() if "/config" in topic and text}


def create_sink(url, **settings):
    return MqttSink(MqttSettings(url=url, topic="t", **settings), "line 1")


def test_a_broker_restart_loses_no_state_and_a_crash_publishes_the_last_will(
    start_broker, launch_process, camera, synthetic_frames, stack
):
    broker, base = start_broker(), "edgefsl/line"
    run = launch_process("run", "--source", camera.url, "--mqtt", broker.url, "--name", "line")
    Subscriber(broker, stack).wait_for_payload(f"{base}/camera/_frame/state", '"label": "gear"')
    broker.kill()
    camera.set_frames(synthetic_frames["board"][0])
    run.events.wait_for_event("label", label="board")
    broker.start()
    Subscriber(broker, stack).wait_for_payload(f"{base}/status", "online")
    late = Subscriber(broker, stack)
    late.wait_for_payload(f"{base}/camera/_frame/state", '"label": "board"')
    late.wait_for_payload(f"{base}/camera/status", "online")
    wait_until(lambda: len(late.retained) == 5, lambda: late.retained)  # those three, the gallery and the sensor
    run.stop(kill=True)
    late.wait_for_payload(f"{base}/status", "offline")


def test_events_queue_until_the_broker_connects_and_a_clean_stop_publishes_offline(start_broker, start_monitor, stack):
    broker = start_broker()
    subscriber, mqtt = Subscriber(broker, stack), create_sink(broker.url)
    mqtt._client.loop_start, connect = lambda: None, mqtt._client.loop_start
    running = start_monitor(mqtt)
    running.events.wait_for_event("label", label="gear")
    connect()
    subscriber.events.wait_for_event("label", label="gear")
    running.stop()
    subscriber.wait_for_payload("t/status", "offline")
    assert subscriber.events == running.events


def test_special_characters_break_no_topic_and_each_zone_has_a_sensor(
    start_broker, start_monitor, camera, recognizer, synthetic_frames, stack
):
    recognizer.rename("gear", "a/#")
    subscriber, (height, width) = Subscriber(broker := start_broker(), stack), synthetic_frames["gear"][0].shape[:2]
    start_monitor(create_sink(broker.url), zones={"+/#": [0, 0, width, height]})
    ((topic, sensor),) = wait_until(subscriber.get_sensors).items()
    assert re.fullmatch(r"homeassistant/sensor/[\w-]+/[\w-]+/config", topic, re.ASCII)
    assert re.fullmatch(r"t/bench/\w+/state", sensor["state_topic"])
    assert (
        json.loads(subscriber.wait_for_payload(sensor["state_topic"], "a/#")).items()
        >= {"label": "a/#", "zone": "+/#"}.items()
    )
    assert sensor["availability"] == [{"topic": "t/status"}, {"topic": "t/bench/status"}]
    subscriber.wait_for_payload("t/bench/status", "online")
    camera.mode = "off"
    subscriber.wait_for_payload("t/bench/status", "offline")
    subscriber.wait_for_payload(sensor["state_topic"], '"label": null')


def test_stale_topics_of_an_earlier_run_are_corrected(start_broker, start_monitor, stack):
    subscriber = Subscriber(broker := start_broker(), stack)
    earlier = start_monitor(create_sink(broker.url), zones={"old": [0, 0, 99, 99]})
    (old_sensor,) = wait_until(subscriber.get_sensors)
    earlier.stop()
    start_monitor(create_sink(broker.url))
    subscriber.wait_for_payload("t/bench/old/state", "")
    subscriber.wait_for_payload(old_sensor, "")
    subscriber.wait_for_payload("t/status", "online")
    subscriber.client.publish("t/status", "offline", qos=1, retain=True).wait_for_publish()  # a delayed last will
    subscriber.client.publish("marker", "yes", qos=1)
    subscriber.wait_for_payload("marker", "yes")
    subscriber.wait_for_payload("t/status", "online")


def test_tls_checks_the_certificate_and_the_password(start_broker, start_monitor, stack, tmp_path):
    key, certificate, passwords, port = (
        tmp_path / "key.pem",
        tmp_path / "cert.pem",
        tmp_path / "passwords",
        find_free_port(),
    )
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=broker -addext subjectAltName=IP:127.0.0.1".split()
    subprocess.run(
        [require_executable("openssl"), *request, "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    subprocess.run([require_executable("mosquitto_passwd"), "-c", "-b", passwords, "me", "p/ss@"], check=True)
    broker = start_broker(
        f"listener {port} 127.0.0.1\ncertfile {certificate}\nkeyfile {key}\npassword_file {passwords}"
    )
    subscriber, valid_url = Subscriber(broker, stack), f"mqtts://me:p%2Fss%40@127.0.0.1:{port}"
    sink_without_ca, unauthorized_sink = (
        create_sink(valid_url),
        create_sink(f"mqtts://me:wrong@127.0.0.1:{port}", ca_file=certificate),
    )
    start_monitor(sink_without_ca, unauthorized_sink, create_sink(valid_url, ca_file=certificate))
    subscriber.events.wait_for_event("label", label="gear")
    wait_until(lambda: "not trusted" in (sink_without_ca.error_message or ""), lambda: sink_without_ca.error_message)
    wait_until(lambda: "refused" in (unauthorized_sink.error_message or ""), lambda: unauthorized_sink.error_message)
    assert sink_without_ca.delivered_count == unauthorized_sink.delivered_count == 0
    with pytest.raises(InputError, match="cannot load"):
        create_sink(valid_url, ca_file=passwords)


def test_home_assistant_distinguishes_a_class_from_its_reserved_states(
    start_broker, start_monitor, recognizer, camera, stack
):
    def render_state(expected_text):
        payload = json.loads(subscriber.wait_for_payload(sensor["state_topic"], expected_text))
        return jinja2.Template(sensor["value_template"]).render(value_json=payload)

    subscriber = Subscriber(broker := start_broker(), stack)
    start_monitor(create_sink(broker.url))
    (sensor,) = wait_until(subscriber.get_sensors).values()
    assert render_state('"label": "gear"') == "gear"
    for old_name, new_name in (("gear", "unknown"), ("unknown", "None"), ("None", "unavailable")):
        recognizer.rename(old_name, new_name)
        assert render_state(f'"label": "{new_name}"') == f'"{new_name}"' == format_label(new_name)
    camera.mode = "off"
    assert render_state('"label": null') == "None"


def test_the_status_is_offline_during_a_stall(start_broker, start_monitor, stack, monkeypatch):
    subscriber, released = Subscriber(broker := start_broker(), stack), threading.Event()
    running = start_monitor(create_sink(broker.url))
    subscriber.wait_for_payload("t/status", "online")
    monkeypatch.setattr(monitor, "_STALL_TIMEOUT_SECONDS", 1)
    running.monitor.observers.append(lambda _: released.wait(TIMEOUT_SECONDS))
    subscriber.wait_for_payload("t/status", "offline")
    released.set()
    subscriber.wait_for_payload("t/status", "online")


def test_a_second_process_cannot_use_the_same_base_topic(start_broker, cli, synthetic_clips):
    url = start_broker().url
    arguments = "run", "--source", synthetic_clips["gear"], "--mqtt", url, "--name"
    with MqttSink(MqttSettings(url=url), "line").lock_base_topic():
        result = cli(*arguments, "line")
        assert (result.exit_code, "its own --name" in " ".join(result.stderr.split())) == (1, True)
        assert cli(*arguments, "other").exit_code == 0


def test_counts_are_retained_with_sensors_that_follow_a_rename(
    start_broker, start_monitor, color_detector, recognizer, camera, stack
):
    def render_sensors():
        payloads = dict(subscriber.payloads)
        return {
            sensor["name"]: jinja2.Template(sensor["value_template"]).render(value_json=json.loads(payload))
            for sensor in subscriber.get_sensors().values()
            if (payload := payloads.get(sensor["state_topic"]))
        }

    def wait_for_sensors(expected_states):
        wait_until(lambda: render_sensors().items() >= expected_states.items(), render_sensors)

    subscriber = Subscriber(broker := start_broker(), stack)
    camera.set_frames(draw_frame(("red", 100, 70), ("blue", 200, 70)))
    start_monitor(create_sink(broker.url), detect=True)
    wait_for_sensors({"bench in view": "2", "bench red in view": "1", "bench unknown in view": "1"})
    camera.set_frames(draw_frame())
    wait_for_sensors({"bench in view": "0", "bench total": "2", "bench red total": "1", "bench green total": "0"})
    recognizer.rename("red", "{{ a/# }}")
    wait_for_sensors({"bench {{ a/# }} total": "1", "bench unknown total": "1"})
    wait_until(
        lambda: (
            not any(
                '"red"' in text or " red " in text for t, text in dict(subscriber.payloads).items() if t != "t/events"
            )
        )
    )
    Subscriber(broker, stack).wait_for_payload("t/bench/_frame/counts", '"total": 2')
    assert "t/bench/_frame/state" not in subscriber.payloads
