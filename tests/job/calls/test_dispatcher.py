"""The dispatcher's own life, which needs no kernel."""

from fake_device import FakeDevice
from hostcall import _native


def test_a_function_that_comes_as_the_job_closes_is_withdrawn(client):
    with FakeDevice() as device:
        dispatcher = _native.Dispatcher(device.segment, 10**9)
        dispatcher.stop()
        assert dispatcher.add(1, 0, False).take() == (0, b"")
