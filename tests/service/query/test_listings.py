"""A list that takes several replies is that of one moment."""

import asyncio
import contextlib

import msgspec
import pytest

from fake_device import MALLOC, FakeDevice
from hostcall.facts.jobs import JobInfo
from hostcall.facts.memory import Leak
from hostcall.wire.homes import home as homes
from hostcall.wire.jobs import notes
from hostcall.wire.queries import control
from hostcall.wire.queries.connection import Connection
from hostcall_service.query import listings

pytestmark = pytest.mark.serve("--reply-bytes=512KiB")

SITES = [notes.Site("k" * 1000, "k.cu", line) for line in range(1, 801)]


@pytest.fixture
def connection(daemon):
    with contextlib.closing(Connection(homes.find(), 10.0, 60.0)) as connection:
        yield connection


@pytest.fixture
def leaky(daemon):
    """Its leaks take two replies."""
    with FakeDevice(SITES[:1]) as device:
        for first in range(1, len(SITES), 20):
            device.link.notes.write(notes.Sites(first, SITES[first : first + 20]))
        for site in range(len(SITES)):
            device.blocks(MALLOC, [(64 + 64 * site, 1000 - site)], site=site)
        device.wait()
        yield device


def put_last_leak_first(device):
    device.blocks(MALLOC, [(1 << 30, 5000)], site=len(SITES) - 1)
    device.wait()


def by_offset(connection, request, kind, change):
    """As a client pages that checks nothing. The list changes after the first reply."""
    pieces = [connection.one(request, control.Rows)]
    assert pieces[0].more
    change()
    while pieces[-1].more:
        pieces.append(connection.one(request, control.Rows, sum(len(p.rows) for p in pieces)))
    return [msgspec.msgpack.decode(row, type=kind) for piece in pieces for row in piece.rows]


def test_leaks_that_change_order_are_each_listed_once(connection, leaky):
    request = control.GetLeaks(job=leaky.id)
    rows = by_offset(connection, request, Leak, lambda: put_last_leak_first(leaky))
    assert [row.line for row in rows] == list(range(1, 801))
    assert connection.rows(request, Leak)[0].line == 800


@pytest.mark.parametrize("change", ["add", "remove"])
def test_jobs_that_come_or_go_shift_no_others(connection, attach, client, change):
    labels = {f"{n:0256}": "x" * 256 for n in range(24)}
    ids = [attach(labels=labels, ring_bytes=64 << 10).id for _ in range(50)]
    changes = {"add": attach, "remove": lambda: client.rm(ids[-2])}
    rows = by_offset(connection, control.Find(), JobInfo, changes[change])
    assert [row.id for row in rows] == ids[::-1]


def test_a_client_begins_again_if_the_daemon_has_lost_its_list(daemon, connection, leaky):
    ask, asked = connection.one, []

    def interrupted(request, kind, skip):
        asked.append(skip)
        if len(asked) == 2:
            put_last_leak_first(leaky)
            daemon.stop()
            daemon.start()
        return ask(request, kind, skip)

    connection.one = interrupted
    rows = connection.rows(control.GetLeaks(job=leaky.id), Leak)
    assert [row.line for row in rows] == [800, *range(1, 800)]


def test_what_is_kept_is_bounded_and_the_greediest_user_loses_it():
    async def fill():
        kept = listings.Listings()
        pieces = listings.cut([bytes(1 << 20)] * 100, 0, 4 << 20)[1:]
        modest = listings.Reader(1, 0, b"")
        kept.keep(modest, pieces[:1])
        for number in range(10):
            kept.keep(listings.Reader(2, number, b""), pieces)
            assert 50 << 20 < kept.size() <= listings.KEPT_BYTES
        for number in range(1000):
            kept.keep(listings.Reader(3, 0, b"%d" % number), listings.cut([1], 0, 4096))
        readers = [listings.Reader(3, 0, b"%d" % number) for number in range(1000)]
        assert 0 < sum(bool(kept.take(reader, 0)) for reader in readers) <= listings.KEPT_LISTS
        assert kept.take(modest, pieces[0].skip) == pieces[:1]

    asyncio.run(fill())
