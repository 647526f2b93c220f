"""What can be wrong with a printf call, in words, for the echo and for `tail`."""

from hostcall._native import ENUMS
from hostcall.wire.jobs.notes import Site
from hostcall.wording.kernel_names import short_name
from hostcall.wording.text import place

_WORDS = {
    "null_format": "the format is a null pointer",
    "bad_conversion": "the format has a conversion that C does not know, which is printed as it "
    "stands",
    "null_string": "a %s argument is a null pointer",
    "cut": "text is cut at [cut]: by default a string may have 4 KiB, and a call 64 KiB",
    "no_format": "the format did not reach the daemon",
    "no_arguments": "the format has a conversion and the call has no arguments: write %% for a "
    "percent sign",
}
_BY_BIT = {bit: _WORDS[name] for name, bit in ENUMS["Problem"].items()}


def problems_of(site: Site, bits: int) -> list[str]:
    where = f"{short_name(site.kernel)} at {place(site.file, site.line)}"
    return [f"printf in {where}: {text}" for bit, text in _BY_BIT.items() if bits & bit]
