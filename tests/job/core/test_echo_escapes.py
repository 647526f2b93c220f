"""The echo's quick check agrees with the escaping that it lets the echo leave out."""

from hostcall import _native
from hostcall.wording import text


def test_only_ascii_that_needs_no_escape_is_plain_wherever_it_is():
    for code in range(256):
        is_plain = code < 128 and text.printable(chr(code)) == chr(code)
        for before in (0, 1, 31, 64, 99):
            assert (
                _native.is_plain(b"a" * before + bytes([code]) + b"a" * (99 - before)) == is_plain
            )
