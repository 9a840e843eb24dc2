"""Real receivers on loopback, for benchmarks and tests: a Mosquitto broker with a subscriber, and a pymodbus server."""

import asyncio
import getpass
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion
from pymodbus.pdu import ModbusPdu
from pymodbus.server import ModbusTcpServer
from pymodbus.simulator import DataType, SimData, SimDevice

HOST = "127.0.0.1"
# Debian installs it outside an ordinary user's PATH.
MOSQUITTO_PATH = shutil.which("mosquitto", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
# Seconds after which `wait_until` fails.
_TIMEOUT = 30


def wait_until(predicate: Callable[[], object]) -> None:
    """Return once `predicate()` is true, or raise `TimeoutError`."""
    deadline = time.monotonic() + _TIMEOUT
    while not predicate():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{predicate} was not true within {_TIMEOUT} s")
        time.sleep(0.01)


def find_free_port() -> int:
    """Return a TCP port of `HOST` on which nothing listens."""
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port: int) -> bool:
    """Return whether `port` of `HOST` accepts a connection."""
    with socket.socket() as connection:
        return connection.connect_ex((HOST, port)) == 0


class MosquittoBroker:
    """A broker's process, which can be killed and started again, with a subscriber to `fruit/#`.

    Args:
        directory: Gets the broker's files.
        extra_config: More lines of mosquitto.conf, such as a second listener.

    Attributes:
        events: The events that the subscriber got, each with its Unix time `received_at`.
        statuses: The status messages that it got.
    """

    def __init__(self, directory: Path, extra_config: str = "") -> None:
        self.port = find_free_port()
        self.url = f"mqtt://{HOST}:{self.port}/fruit"
        self.events: list[dict[str, Any]] = []
        self.statuses: list[dict[str, Any]] = []
        database_path = directory / "mosquitto.db"
        database_path.unlink(missing_ok=True)
        self._config_path = directory / "mosquitto.conf"
        self._config_path.write_text(
            f"user {getpass.getuser()}\nlog_dest none\nset_tcp_nodelay true\nper_listener_settings true\n"
            f"persistence true\npersistence_location {directory.absolute()}/\n"
            f"listener {self.port} {HOST}\nallow_anonymous true\n{extra_config}\n"
        )
        self.start_process()
        self._subscriber = self._create_subscriber()

    def start_process(self) -> None:
        """Start the broker, and wait until it listens."""
        self.process = subprocess.Popen([str(MOSQUITTO_PATH), "-c", self._config_path])
        wait_until(lambda: is_listening(self.port))

    def kill_process(self) -> None:
        """End the broker with SIGKILL."""
        self.process.kill()
        self.process.wait()

    def save_subscription(self) -> None:
        """Restart the broker, which saves the subscriber's session: after a kill, it gets what precedes its return."""
        self.process.terminate()
        self.process.wait()
        self.start_process()

    def close(self) -> None:
        """End the subscriber and the broker."""
        self._subscriber.disconnect()
        self._subscriber.loop_stop()
        self.kill_process()

    def _create_subscriber(self) -> Client:
        subscribed_event = threading.Event()
        subscriber = Client(CallbackAPIVersion.VERSION2, "subscriber", clean_session=False)
        subscriber.on_subscribe = lambda *_: subscribed_event.set()
        subscriber.on_message = lambda _client, _userdata, message: self._record_message(message)
        subscriber.reconnect_delay_set(0.05, 0.05)  # type: ignore[arg-type]
        subscriber.connect(HOST, self.port)
        subscriber.subscribe("fruit/#", qos=1)
        subscriber.loop_start()
        wait_until(subscribed_event.is_set)
        return subscriber

    def _record_message(self, message: MQTTMessage) -> None:
        messages = self.events if message.topic == "fruit" else self.statuses
        messages.append(json.loads(message.payload) | {"received_at": time.time()})


class ModbusPlc:
    """A pymodbus server that reads the ring buffer as docs/counting.md tells a PLC to, after every write.

    Args:
        register_count: The number of its holding registers.
        address: The address of the header.

    Attributes:
        registers: The registers as written, from `address`.
        slots: The registers of each event that it read, by sequence number.
        receive_times: The Unix time at which it read each, by sequence number.
    """

    def __init__(self, register_count: int = 272, address: int = 0) -> None:
        self.port = find_free_port()
        self.url = f"modbus://{HOST}:{self.port}"
        self.registers = [0] * 272
        self.slots: dict[int, list[int]] = {}
        self.receive_times: dict[int, float] = {}
        self._last_sequence = 0
        self._address = address
        self._device = SimDevice(0, [SimData(address, register_count, datatype=DataType.REGISTERS)])
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.start_server()

    def start_server(self) -> None:
        """Start to listen."""

        async def create_server() -> ModbusTcpServer:
            server = ModbusTcpServer(self._device, address=(HOST, self.port), trace_pdu=self._record_write)
            await server.serve_forever(background=True)
            return server

        self._server = asyncio.run_coroutine_threadsafe(create_server(), self._loop).result()

    def stop_server(self) -> None:
        """Close the listener and its connections."""
        asyncio.run_coroutine_threadsafe(self._server.shutdown(), self._loop).result()

    def close(self) -> None:
        """Stop the server and its thread."""
        self.stop_server()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _record_write(self, is_response: bool, pdu: ModbusPdu) -> ModbusPdu:
        if not is_response:
            offset = pdu.address - self._address
            self.registers[offset : offset + len(pdu.registers)] = pdu.registers
            self._read_new_events()
        return pdu

    def _read_new_events(self) -> None:
        latest_sequence = self.registers[2] << 16 | self.registers[3]
        for sequence in range(max(self._last_sequence, latest_sequence - 16) + 1, latest_sequence + 1):
            offset = 16 + 16 * (sequence % 16)
            slot = self.registers[offset : offset + 16]
            if slot[0] << 16 | slot[1] == sequence:
                self.slots[sequence] = slot
                self.receive_times[sequence] = time.time()
        self._last_sequence = latest_sequence
