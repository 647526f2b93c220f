"""0.1.0 kept the words of a dump that looked like addresses. The recorded homes have none."""

from fake_device import MALLOC, FakeDevice
from hostcall.wire.jobs import notes

BLOCK = 1 << 40


def test_they_are_arguments_with_their_blocks(client):
    pointers = [(0, BLOCK + 16), (24, BLOCK + 32)]
    dumped = notes.Dumped(
        exception="an illegal address", kernel="k", pointers=pointers, argument_offsets=[0, 8, 16]
    )
    with FakeDevice() as device:
        device.blocks(MALLOC, [(BLOCK, 100)])
        device.link.notes.write(dumped)
        device.link.notes.write(
            notes.Fault("fault", "CUDA_ERROR_ILLEGAL_ADDRESS", "k", "illegal_address")
        )
        device.wait()
    [error] = client.errors(device.id)
    found = [(each.offset, each.argument, each.block.bytes) for each in error.parameters]
    assert found == [(0, 1, 100), (24, 3, 100)]
    assert "the pointer at byte 8 of argument 3 is 0x10000000020" in str(client.why(device.id))
