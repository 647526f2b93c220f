"""A pool's segments side by side in one line, with each block in the colour of its line."""

import collections
import itertools

from rich.text import Text

from hostcall.facts.stacks import users_frame
from hostcall_client.top import plot
from hostcall_client.top.detail_feed import Detail

_SHADES = "·░▒█"  # by how much of a cell is in use


def draw(detail: Detail, width: int) -> Text:
    title = "segments at the failure " if detail.segments[0].is_at_failure else "segments "
    cells = max(width - len(title), 1)
    cell_bytes = sum(each.bytes for each in detail.segments) // cells + 1
    places = {users_frame(row.stack): at for at, row in reversed([*enumerate(detail.sites)])}
    used = [collections.Counter[int]() for _ in range(cells)]  # bytes, by the place of a colour
    starts = itertools.accumulate((each.bytes for each in detail.segments), initial=0)
    for start, segment in zip(starts, detail.segments, strict=False):
        for piece in segment.pieces:
            low, high = start + piece.offset, start + piece.offset + piece.bytes
            colour = min(places.get(piece.line, len(plot.COLOURS)), len(plot.COLOURS) - 1)
            for cell in range(low // cell_bytes, min(-(-high // cell_bytes), cells)):
                used[cell][colour] += min(high, (cell + 1) * cell_bytes) - max(
                    low, cell * cell_bytes
                )
    strip = Text.assemble((title, "dim"))
    for held in used:
        shade = min(-(-held.total() * (len(_SHADES) - 1) // cell_bytes), len(_SHADES) - 1)
        strip.append(_SHADES[shade], plot.COLOURS[held.most_common(1)[0][0]] if held else "dim")
    return strip
