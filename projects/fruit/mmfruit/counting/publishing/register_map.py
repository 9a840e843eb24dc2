"""The Modbus holding registers: a header, and a ring buffer of events. docs/counting.md has the same map."""

import struct
from typing import TYPE_CHECKING

from mmfruit.counting.publishing.receiver import EventMessage, StatusMessage

if TYPE_CHECKING:
    from mmfruit.counting.counter import Counter

# The offset of the latest sequence number in the header.
SEQUENCE_OFFSET = 2
# The offset of the first slot. The header's unused registers are reserved.
RING_OFFSET = 16
# A PLC reads once per scan, in which one frame may give several events.
SLOT_COUNT = 16
# In registers.
SLOT_LENGTH = 16
REGISTER_COUNT = RING_OFFSET + SLOT_COUNT * SLOT_LENGTH

_STATES = ("stopped", "counting", "no_frames", "black", "frozen")
_DIRECTIONS = ("left", "right", "up", "down")
_UNKNOWN_UINT16 = 0xFFFF
_UNKNOWN_INT32 = -(2**31)


def get_slot_offset(sequence: int) -> int:
    """Return the offset of the slot that holds the event numbered `sequence`."""
    return RING_OFFSET + sequence % SLOT_COUNT * SLOT_LENGTH


def encode_uint32(value: int) -> list[int]:
    """Return `value` modulo 2**32 as two registers, the high word first."""
    return list(struct.unpack(">2H", (value % 2**32).to_bytes(4)))


def encode_header(status: StatusMessage) -> list[int]:
    """Return the header's registers for `status`."""
    return [status.heartbeat % 2**16, _STATES.index(status.state), *encode_uint32(status.sequence)]


def encode_slot(message: EventMessage, counter: Counter) -> list[int]:
    """Return a slot's registers for `message`, whose grade and line become indices into those of `counter`."""
    event = message.event
    age = message.age
    ejector_delay_ms = _UNKNOWN_INT32
    if event.ejector_delay is not None:
        # From now, since a PLC has no clock in common with the camera.
        ejector_delay_ms = max(_UNKNOWN_INT32 + 1, min(round((event.ejector_delay - age) * 1000), 2**31 - 1))
    return [
        *encode_uint32(message.sequence),
        *encode_uint32(event.id),
        *encode_uint32(ejector_delay_ms),
        counter.detector.classes.index(event.grade),
        int(event.grade in counter.rule.defects),
        _encode_uint16(event.size_band),
        _encode_uint16(event.diameter, scale=10),
        [line.name for line in counter.lines].index(event.line),
        _DIRECTIONS.index(event.direction),
        *map(_encode_uint16, event.position),
        _encode_uint16(event.confidence, scale=1000),
        _encode_uint16(age, scale=1000),
    ]


def _encode_uint16(value: float | None, scale: int = 1) -> int:
    return _UNKNOWN_UINT16 if value is None else max(0, min(round(value * scale), _UNKNOWN_UINT16 - 1))
