"""Words for a copy or a memset that the driver has refused, and whose memory does not fit."""

from hostcall.facts.driver_calls import Misfit
from hostcall.wording.text import size

ADVICE = {
    "negative": "look for a subtraction or a 32-bit product in that size",
    "past_end": "compare the two sizes, which are both in bytes and not in elements",
    "freed": "keep the block until this line has run",
    "host": "see that the destination comes first, and that the direction fits the two pointers",
    "null": "see whether its allocation has run, and has succeeded",
}


def said(misfit: Misfit) -> str:
    block = f"a block of {size(misfit.block_bytes)}"
    if misfit.flaw == "past_end":
        over = size(misfit.offset + misfit.size - misfit.block_bytes)
        return f"it goes {over} past the end of its {misfit.role}, {block}"
    return {
        "negative": f"its size is negative: {misfit.size:,}",
        "freed": f"its {misfit.role} is in {block} that has been freed",
        "host": f"its {misfit.role} is in host memory, and the call takes it for the GPU's",
        "null": f"its {misfit.role} is null, or near it",
    }[misfit.flaw]


def asked(misfit: Misfit) -> str:
    where = f", at offset {misfit.offset:,} of {misfit.block_bytes:,}" * bool(misfit.block_bytes)
    return f"it asked for {misfit.size:,} bytes{where}"
