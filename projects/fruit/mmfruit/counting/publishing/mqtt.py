"""An MQTT client that publishes events and a retained status as JSON."""

import json
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from math import inf
from typing import cast

from paho.mqtt.client import Client, MQTTMessageInfo
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode

from mmfruit.counting.event_writer import to_record
from mmfruit.counting.publishing.endpoint import Endpoint
from mmfruit.counting.publishing.receiver import RESPONSE_TIMEOUT, EventMessage, StatusMessage

# The broker publishes the will after 1.5 times this many seconds of silence.
_KEEPALIVE_INTERVAL = 5


class MqttReceiver:
    """A `Receiver` for an MQTT broker.

    Each connection has a new client, which the calling thread drives. paho's own reconnection would send an
    unacknowledged event again, although the broker may have delivered it.

    Args:
        endpoint: The broker and the topic.
    """

    # paho's limit on unacknowledged messages.
    max_batch_size = 20
    # A late event is still a record, and its `age` says how late it is.
    max_queue_time = inf

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._status_topic = f"{endpoint.topic.rstrip('/')}/status"
        self._started_at = round(time.time(), 3)
        self._client = self._create_client()
        self._refusal: str | None = None

    def connect(self) -> None:
        self._client = self._create_client()
        self._refusal = None
        self._client.connect(self._endpoint.host, self._endpoint.port, _KEEPALIVE_INTERVAL)
        # Nagle's algorithm would hold back a frame's second event until the first is acknowledged.
        cast(socket.socket, self._client.socket()).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._wait_until(self._client.is_connected)

    def check_connection(self) -> None:
        self._validate_result(self._client.loop(timeout=0))

    def send_events(self, messages: Sequence[EventMessage]) -> None:
        deliveries = []
        for message in messages:
            header = {"sequence": message.sequence, "started_at": self._started_at, "age": round(message.age, 3)}
            deliveries.append(self._publish_json(self._endpoint.topic, header | to_record(message.event)))
        self._wait_until(lambda: all(delivery.is_published() for delivery in deliveries))

    def send_status(self, status: StatusMessage) -> None:
        header = {"state": status.state, "heartbeat": status.heartbeat, "sequence": status.sequence}
        payload = header | {"started_at": self._started_at} | status.totals
        self._wait_until(self._publish_json(self._status_topic, payload, retain=True).is_published)

    def close(self) -> None:
        self._client.disconnect()
        # paho leaves the socket open if it cannot write the disconnection.
        if connection := self._client.socket():
            connection.close()

    def _create_client(self) -> Client:
        endpoint = self._endpoint
        client = Client(CallbackAPIVersion.VERSION2, f"mmfruit{secrets.token_hex(8)}", reconnect_on_failure=False)
        client.connect_timeout = RESPONSE_TIMEOUT
        client.will_set(self._status_topic, json.dumps({"state": "disconnected"}), qos=1, retain=True)
        if endpoint.username is not None:
            client.username_pw_set(endpoint.username, endpoint.password)
        if endpoint.scheme == "mqtts":
            client.tls_set_context()

        def record_refusal(_client: Client, _userdata: object, _flags: object, reason: object, _: object) -> None:
            self._refusal = None if reason == 0 else f"the broker refused the connection ({reason})"

        client.on_connect = record_refusal
        return client

    def _publish_json(self, topic: str, payload: object, retain: bool = False) -> MQTTMessageInfo:
        delivery = self._client.publish(topic, json.dumps(payload), qos=1, retain=retain)
        self._validate_result(delivery.rc)
        return delivery

    def _wait_until(self, predicate: Callable[[], bool]) -> None:
        deadline = time.monotonic() + RESPONSE_TIMEOUT
        while not predicate():
            if (remaining_seconds := deadline - time.monotonic()) < 0:
                raise TimeoutError(f"no response within {RESPONSE_TIMEOUT} s")
            self._validate_result(self._client.loop(remaining_seconds))

    def _validate_result(self, code: MQTTErrorCode) -> None:
        if code != MQTTErrorCode.MQTT_ERR_SUCCESS:
            raise ConnectionError(self._refusal or "the connection was lost")
