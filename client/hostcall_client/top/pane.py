"""What the panes share. They draw rich `Text` and never a string, which could be read as markup."""

from collections.abc import Sequence

from rich.segment import Segment
from rich.text import Text
from textual.strip import Strip
from textual.widget import Widget


class Pane(Widget):
    """A title on a rule, and as many rows as fit. Rows that do not are never made."""

    def __init__(self) -> None:
        super().__init__()
        self._strips: list[Strip] = []

    def draw(self, width: int, height: int) -> tuple[Text, list[Text]]:
        """The title, and up to `height` rows."""
        raise NotImplementedError

    def redraw(self) -> None:
        width, height = self.size
        if not (width and height):
            return
        title, rows = self.draw(width, height - 1)
        rule = Text.assemble(("── ", "dim"), title, " ")
        rule.append("─" * (width - rule.cell_len), "dim")
        strips = [self._strip(fit(row, width)) for row in (rule, *rows)]
        if strips != self._strips:
            self._strips = strips
            self.refresh()

    def on_resize(self) -> None:
        self.redraw()

    def render_line(self, y: int) -> Strip:
        if y < len(self._strips):
            return self._strips[y]
        return Strip.blank(self.size.width, self.rich_style)

    def _strip(self, row: Text) -> Strip:
        # Text.render leaves out the style of the whole unless it has been made a span.
        segments = Text.assemble(row).render(self.app.console)
        return Strip(Segment.apply_style(segments, self.rich_style))


def fit(text: Text, width: int, right: bool = False) -> Text:
    fitted = text.copy()
    fitted.truncate(max(width, 1), overflow="ellipsis")
    (fitted.pad_left if right else fitted.pad_right)(width - fitted.cell_len)
    return fitted


def table(rows: Sequence[dict[str, Text]], width: int, words: Sequence[str]) -> list[Text]:
    """A head and the rows. Columns of `words` go left, and the widest of them give way."""
    widths = {name: max(len(name), *(row[name].cell_len for row in rows)) for name in rows[0]}
    room = width - 2 * (len(widths) - 1)
    yielding = [name for name in words if name in widths]
    for name in yielding:
        widths[name] = min(widths[name], width)
    for _ in range(sum(widths.values()) - room):
        widest = max(yielding, key=widths.__getitem__)
        widths[widest] = max(widths[widest] - 1, 4)
    head = {name: Text(name, "bold") for name in widths}
    return [
        Text("  ").join(fit(row[name], widths[name], name not in words) for name in widths)
        for row in (head, *rows)
    ]


def heading(name: str, *facts: str) -> Text:
    return Text.assemble((name, "bold"), *(f" · {fact}" for fact in facts if fact))


def short_count(count: float) -> str:
    """In at most five characters."""
    if count < 9999.5:
        return f"{count:,.0f}" if count >= 10 or count == int(count) else f"{count:.1f}"
    for prefix in "kMGTPE":
        count /= 1000
        if count < 999.5:
            return f"{count:.3g}{prefix}"
    return "many"
