"""A page of whole lines, exactly as show.py shows them one by one, and many times faster.

The page's text is escaped in one go, and native code fills in a *form* for each line: the text that
shows any line of one site and launch, with blanks for the rest.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from hostcall.views import cells
from hostcall.wording.text import decode, printable
from hostcall_client import _native
from hostcall_client.output.joining import WholeLines
from hostcall_client.output.lines import Line
from hostcall_client.render import show

# Replaced here. Like the native blanks, they are codes that escaped text cannot have.
_LAUNCH = "\x10"
_LAUNCH_NUMBER = "\x11"
_BACKSLASH = "\x12"

_PLAIN_IN_JSON = b"\n" + bytes(range(0x20, 0x7F)).translate(None, b'"\\')
_JSON_BLANKS = {
    "time": _native.TIME,
    "launch": _LAUNCH,
    "launch_number": _LAUNCH_NUMBER,
    "block": f"[{_native.BLOCK}]",
    "thread": f"[{_native.THREAD}]",
    "text": f'"{_native.TEXT}"',
}


def as_json(whole: WholeLines) -> None:
    def form(sample: Line) -> str:
        fields = show.line_fields(sample) | dict.fromkeys(_JSON_BLANKS)
        shown = show.json_text(fields)
        for key, blank in _JSON_BLANKS.items():  # a string cannot match: its quotes are escaped
            shown = shown.replace(f'"{key}": null', f'"{key}": {blank}')
        return shown

    def escape(text: str) -> str:
        if not text.encode().translate(None, _PLAIN_IN_JSON):
            return text  # nearly always, and many times faster than the encoder
        shown = show.json_text(text)[1:-1]
        return shown.replace("\\\\", _BACKSLASH).replace("\\n", "\n").replace(_BACKSLASH, "\\\\")

    _fill(whole, form, escape)


def lines(whole: WholeLines, name_jobs: bool, bare: bool) -> None:
    def form(sample: Line) -> str:
        if bare:
            return _native.TEXT
        who = f"{cells.job_text(sample)} " if name_jobs else ""
        where = f"b{_native.SHORT_BLOCK} t{_native.SHORT_THREAD}"
        return f"{printable(who)}{show.site_text(sample)} {where} | {_native.TEXT}"

    _fill(whole, form, printable)


def _fill(whole: WholeLines, form: Callable[[Line], str], escape: Callable[[str], str]) -> None:
    """`form` is given a sample of a site's lines. `escape` must leave newlines as they are."""
    job, page, numbers = whole.job, whole.page, whole.numbers
    sites = page.head.sites

    @functools.lru_cache(1024)
    def form_of_site(index: int, kernel: str | None) -> str:
        sample = Line(
            job.id, job.rank, job.device, 0.0, kernel, 0, (0, 0, 0), (0, 0, 0),
            sites[index].file, sites[index].line, b"", job.host,
        )  # fmt: skip
        return f"{form(sample)}\n"

    def form_of(index: int, launch: int, time: int) -> str:
        kernel = sites[index].kernel
        number = numbers.of(kernel, launch, time) if numbers else None
        if not kernel and numbers:
            kernel = numbers.kernel_of(launch, time)
        shown = form_of_site(index, kernel).replace(_LAUNCH, str(launch))
        return shown.replace(_LAUNCH_NUMBER, "null" if number is None else str(number))

    text = bytes(page.text)
    _native.fill_forms(
        bytes(page.records),
        text,
        escape(decode(text)),
        page.head.clock_offset,
        form_of,
        bool(numbers and numbers.has_replays),
        show.write_text,
    )
