"""The daemon's formatter against the C library's snprintf, through a real segment and store."""

import ctypes
import locale
import math
import random
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fake_device import PRINT_KNOWN, FakeDevice, text
from hostcall.wire.jobs.notes import Site
from support import output

LIBC = ctypes.CDLL(None)
SEPARATOR = b"\x1e\x1f\n"
INTEGER_LENGTHS = ["", "hh", "h", "l", "ll", "j", "z", "t"]
LENGTHS = {
    **dict.fromkeys("diuoxX", INTEGER_LENGTHS),
    **dict.fromkeys("fFeEgGaA", ("", "l", "L")),
    **dict.fromkeys("cs", ("", "l")),
    **dict.fromkeys("p%", ("",)),
}
EDGE_INTEGERS = [0, 1, -1, 8, 127, 128, 255, 256, -32768, 65535, 2**31, 2**32, -(2**63), 2**63 - 1]
EDGE_REALS = [0.0, -0.0, 0.5, 1.5, 2.5, 0.125, 0.05, 9.9999995, 999999.5, 1e-5, 1e-4, 1e15, 1e22]
EDGE_REALS += [2.0**53, 2.0**53 - 1, 2.0**52 - 0.5, 5e-324, 2.0**-75, 1.7976931348623157e308]
EDGE_REALS += [math.inf, -math.inf, math.nan, -math.nan]


def snprintf(format, *arguments):
    buffer = ctypes.create_string_buffer(8192)
    size = LIBC.snprintf(buffer, ctypes.c_size_t(len(buffer)), format, *arguments)
    assert 0 <= size < len(buffer)
    return buffer.raw[:size]


@pytest.fixture(autouse=True)
def utf8_locale():
    before = locale.setlocale(locale.LC_CTYPE)
    locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    yield
    locale.setlocale(locale.LC_CTYPE, before)


def random_real(rng):
    return rng.choice([
        rng.choice(EDGE_REALS),
        struct.unpack("<d", rng.randbytes(8))[0],
        rng.uniform(-1, 1) * 10.0 ** rng.randint(-22, 18),
        rng.randint(-(10**6), 10**6) / 2 ** rng.randint(0, 12),  # ties
    ])  # fmt: skip


def random_argument(rng, letter, length, precision):
    """As the C library takes it, and as a device stores it."""
    if letter in "fFeEgGaA":
        value = random_real(rng)
        kind = ctypes.c_longdouble if length == "L" else ctypes.c_double
        return kind(value), struct.pack("<d", value)
    if letter == "s":
        if rng.random() < 0.1:
            return None, text(b"", 1 << 31)
        value = "".join(rng.choices("az %\né€😀", k=rng.randint(0, 12)))
        if length:
            return ctypes.c_wchar_p(value), text(value[:precision].encode("utf-32-le"))
        return value.encode(), text(value.encode()[:precision])
    if letter == "c":
        value = ord(rng.choice("aé€😀")) if length else rng.randint(-128, 300)
    else:
        value = rng.choice([rng.choice(EDGE_INTEGERS), rng.getrandbits(rng.randint(1, 64))])
    wide = letter == "p" or (letter != "c" and length not in ("", "h", "hh"))
    argument = ctypes.c_uint64(value) if wide else ctypes.c_uint32(value)
    return argument, bytes(argument)


def random_conversion(rng, letter, length, flags):
    arguments, row, spec, precision = [], b"", f"%{flags}", None
    for prefix in ("", "."):
        form, number = (
            rng.choice("--*nn"),
            rng.choice([0, 1, 2, 5, 6, 17, 19, 20, rng.randint(0, 70)]),
        )
        if form == "*":
            # With the 0 flag and a negative width, some glibc versions pad a real on the right
            # with zeros, against the standard.
            if prefix or "0" not in flags or letter not in "fFeEgGaA":
                number *= rng.choice([1, 1, -1])
            arguments.append(ctypes.c_int(number))
            row += struct.pack("<i", number)
            spec += prefix + "*"
        elif form == "n":
            spec += prefix + (str(number) if number else "")
        if prefix and form != "-" and number >= 0:
            precision = number
    if letter != "%":
        argument, stored = random_argument(rng, letter, length, precision)
        arguments.append(argument)
        row += stored
    return (spec + length + letter).encode(), arguments, row


def assert_as_snprintf(client, calls):
    with FakeDevice() as device:
        for format, _, row in calls:
            device.print(format + SEPARATOR, row)
    made = output(client, device.id).split(SEPARATOR)[:-1]
    for (format, arguments, _), ours in zip(calls, made, strict=True):
        assert ours == snprintf(format, *arguments), (format, arguments)


@pytest.mark.parametrize("letter", LENGTHS)
def test_every_flag_and_length_of_each_conversion(client, letter):
    rng, calls = random.Random(letter), []
    for length in LENGTHS[letter]:
        for subset in range(32):
            flags = [flag for bit, flag in enumerate("-+ #0") if subset >> bit & 1]
            for _ in range(160 // len(LENGTHS[letter])):
                rng.shuffle(flags)
                calls.append(random_conversion(rng, letter, length, "".join(flags)))
    assert_as_snprintf(client, calls)


def test_the_fast_path_of_percent_f_rounds_as_the_library_does(client):
    rng, calls = random.Random(1), []
    for _ in range(20_000):
        value, format = random_real(rng), b"%%.%df" % rng.randint(0, 19)
        calls.append((format, [ctypes.c_double(value)], struct.pack("<d", value)))
    assert_as_snprintf(client, calls)


@settings(max_examples=30)
@given(rng=st.randoms(use_true_random=True), literals=st.lists(st.binary(max_size=9), max_size=12))
def test_conversions_among_literals(client, rng, literals):
    format, arguments, row = b"", [], b""
    for literal in literals:
        letter = rng.choice(list(LENGTHS))
        spec, more, stored = random_conversion(rng, letter, rng.choice(LENGTHS[letter]), "")
        format += literal.translate(None, b"%\0\x1e") + spec
        arguments, row = arguments + more, row + stored
    assert_as_snprintf(client, [(format, arguments, row)])


@pytest.mark.parametrize(
    ("format", "row", "made"),
    [
        (b"a%nb%d", struct.pack("<Qi", 8, 5), b"ab5"),
        (b"%#b %08B", struct.pack("<ii", 5, 5), b"0b101 00000101"),
        (b"%0*.1e|", struct.pack("<id", -9, 1), b"1.0e+00  |"),
        (b"%1$d %*y %l", b"", b"%1$d %*y %l"),
        (b"%d %lld %lld\n", struct.pack("<iq", 1, 2), b"1 2 [cut]\n"),
        (b"%999999999999d|\n", bytes(4), b" " * 65536 + b"[cut]\n"),
        (b"%.*f", struct.pack("<id", 2**31 - 1, 1), b"1." + b"0" * 65534 + b"[cut]"),
        (b"%*d", struct.pack("<ii", -(2**31), 1), b"1" + b" " * 65535 + b"[cut]"),
        (b"%s", struct.pack("<I", 10**6) + b"abcdefgh", b"abcdefgh[cut]"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_where_the_library_is_no_guide(client, format, row, made):
    with FakeDevice() as device:
        device.print(format, row)
    assert output(client, device.id) == made


def test_rows_of_a_warp_with_a_format_from_the_site_table(client):
    sites = [Site("k", "k.cu", 1), Site("k", "k.cu", 2, b"%d %lld %f\n")]
    rows = [struct.pack("<iqd", n, n << 40, n / 2) for n in range(3)]
    with FakeDevice(sites) as device:
        warp = 32 | (5 - 1) << 10 | (4 - 1) << 20
        device.frame(PRINT_KNOWN, rows, site=1, lanes=1 << 31 | 0b1010, warp=warp)
        device.frame(PRINT_KNOWN, rows[:1], site=7)
    assert [(line.thread, line.text) for line in client.tail(device.id)] == [
        ((3, 2, 1), "0 0 0.000000"),
        ((0, 3, 1), f"1 {1 << 40} 0.500000"),
        ((3, 0, 3), f"2 {2 << 40} 1.000000"),
        ((0, 0, 0), "(unknown format)"),
    ]


def test_text_far_larger_than_its_frames_comes_in_pages(client):
    with FakeDevice() as device:
        for start in range(0, 320, 32):
            device.print(b"%60000d\n", *(struct.pack("<i", start + n) for n in range(32)))
    chunks = list(client.raw(device.id))
    assert max(map(len, chunks)) <= 4 << 20
    assert list(map(int, b"".join(chunks).split())) == list(range(320))
