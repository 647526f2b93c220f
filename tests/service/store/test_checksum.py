"""The store's checksum is the xxHash library's."""

import importlib
import struct

import pytest
import xxhash

import hostcall_service
from fake_device import FakeDevice


def test_any_xxh64_can_check_a_log(daemon):
    with FakeDevice() as device:
        device.flood(100)
    data = (daemon.home / "jobs" / device.id / "print.0000000000000000").read_bytes()
    assert data
    at = 0
    while at < len(data):
        head, body, size = struct.unpack_from("<4xIQI", data, at)
        assert head == xxhash.xxh64_intdigest(data[at + 8 : at + 64], at) % 2**32
        assert body == xxhash.xxh64_intdigest(data[at + 64 : at + 64 + size])
        at += 64 + size


def test_an_xxhash_that_hides_its_function_is_named(monkeypatch):
    monkeypatch.setattr(xxhash._xxhash, "__file__", "libm.so.6")
    with pytest.raises(ImportError, match=r"needs the C function XXH64.*pip install"):
        importlib.reload(hostcall_service)
