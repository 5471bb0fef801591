"""Writes scalars in TensorBoard's format. The long tests use the real writers."""

import struct

import google_crc32c

from pooldeck.tensorboard.event_files import masked


def _varint(number):
    number, data = number % 2**64, bytearray()
    while number > 127:
        data.append(number & 127 | 128)
        number >>= 7
    return bytes([*data, number])


def _field(key, data):
    return key + _varint(len(data)) + data


def _checked(data):
    return data + struct.pack("<I", masked(google_crc32c.value(data)))


def scalars(steps, tag="loss"):
    """Each value equals its step."""
    records, named = [], _field(b"\n", tag.encode())
    for step in steps:
        summary = _field(b"*", _field(b"\n", named + b"\x15" + struct.pack("<f", step)))
        event = b"\t" + struct.pack("<d", 1.7e9 + step / 10) + b"\x10" + _varint(step) + summary
        records.append(_checked(struct.pack("<Q", len(event))) + _checked(event))
    return b"".join(records)
