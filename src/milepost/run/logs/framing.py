"""The framing of TFRecord files, which TensorBoard's event files are.

TensorBoard has it too, in a module that imports a stand-in for TensorFlow and, where it is installed, boto3. That
would be the largest part of a run's start.
"""

import functools
import struct


@functools.cache
def _table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [(crc >> 1) ^ (0x82F63B78 * (crc & 1)) for crc in table]
    return table


def checksum(data: bytes) -> int:
    """CRC-32C, masked as the format asks. It needs no extra, and is too slow for images."""
    table, crc = _table(), 0xFFFFFFFF
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    return masked(crc ^ 0xFFFFFFFF)


def masked(crc: int) -> int:
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def framed(record: bytes) -> bytes:
    length = struct.pack("<Q", len(record))
    return b"".join(part + struct.pack("<I", checksum(part)) for part in (length, record))
