"""A Modbus TCP client that writes events into a PLC's holding registers."""

import logging
from collections.abc import Sequence
from itertools import groupby

from pymodbus.client import ModbusTcpClient
from pymodbus.pdu import PDUexception

from mmfruit.counting.counter import Counter
from mmfruit.counting.publishing import register_map
from mmfruit.counting.publishing.endpoint import Endpoint
from mmfruit.counting.publishing.receiver import RESPONSE_TIMEOUT, EventMessage, StatusMessage

# The protocol's limit on the registers of one write.
_MAX_WRITE_LENGTH = 123

# Without a handler, Python would print pymodbus's record of each failed attempt to connect.
logging.getLogger("pymodbus").addHandler(logging.NullHandler())


class ModbusReceiver:
    """A `Receiver` for a Modbus TCP server.

    Args:
        endpoint: The server.
        counter: The counter whose classes and lines the registers index.
    """

    max_batch_size = _MAX_WRITE_LENGTH // register_map.SLOT_LENGTH
    # An ejector that acted on an old event would hit another fruit.
    max_queue_time = 1.0

    def __init__(self, endpoint: Endpoint, counter: Counter) -> None:
        self._endpoint = endpoint
        self._counter = counter
        self._client = ModbusTcpClient(endpoint.host, port=endpoint.port, timeout=RESPONSE_TIMEOUT, retries=0)
        self._is_ring_cleared = False

    def connect(self) -> None:
        if not self._client.connect():
            raise ConnectionError("cannot connect")
        # An earlier run's slots could have this run's sequence numbers.
        if not self._is_ring_cleared:
            for offset in range(register_map.RING_OFFSET, register_map.REGISTER_COUNT, _MAX_WRITE_LENGTH):
                self._write_registers(offset, [0] * min(_MAX_WRITE_LENGTH, register_map.REGISTER_COUNT - offset))
            self._is_ring_cleared = True

    def check_connection(self) -> None:
        if not self._client.connected:
            raise ConnectionError("the connection was lost")

    def send_events(self, messages: Sequence[EventMessage]) -> None:
        # Adjacent slots go in one request, since a PLC may answer only once per scan.
        for _, group in groupby(enumerate(messages), _get_run_key):
            run = [message for _, message in group]
            registers = [value for message in run for value in register_map.encode_slot(message, self._counter)]
            self._write_registers(register_map.get_slot_offset(run[0].sequence), registers)
        # Last, so that the PLC reads only complete slots.
        self._write_registers(register_map.SEQUENCE_OFFSET, register_map.encode_uint32(messages[-1].sequence))

    def send_status(self, status: StatusMessage) -> None:
        self._write_registers(0, register_map.encode_header(status))

    def close(self) -> None:
        self._client.close()

    def _write_registers(self, offset: int, values: list[int]) -> None:
        first_address = self._endpoint.address
        response = self._client.write_registers(first_address + offset, values, device_id=self._endpoint.unit)
        if isinstance(response, PDUexception):
            raise ConnectionError(
                f"Modbus exception {response.exception_code}; expected unit {self._endpoint.unit} to have writable "
                f"holding registers {first_address} to {first_address + register_map.REGISTER_COUNT - 1}"
            )


def _get_run_key(item: tuple[int, EventMessage]) -> int:
    """Return a value that is equal for the enumerated messages whose slots are adjacent."""
    index, message = item
    return message.sequence % register_map.SLOT_COUNT - index
