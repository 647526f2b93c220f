"""The chosen job's newest lines."""

import re

from rich.text import Text

from hostcall.wording.text import one_line
from hostcall_client.top.output_feed import SEARCHED_CALLS, Output
from hostcall_client.top.pane import Pane, heading


class OutputPane(Pane):
    """The chosen job's last lines, which can be paused, scrolled and filtered."""

    job_name = ""
    filter_text = ""
    column = 0
    trouble: str | None = None
    output: Output | None = None
    _back: int | None = None  # lines from the end, while it is paused

    def show(self, output: Output | None) -> None:
        if self._back is None:
            self.output = output

    def page(self, by: int) -> None:
        """Going back pauses it, since a flood would carry the lines away."""
        room = max(self.size.height - 1, 1)
        back = (self._back or 0) - by * room
        if self.output and (by < 0 or back > 0):
            self._back = min(back, max(len(self.output.lines) - room, 0))
        else:
            self.follow()

    def pause(self) -> None:
        self._back = 0 if self._back is None and self.output else None

    def follow(self) -> None:
        self._back = None

    def draw(self, width: int, height: int) -> tuple[Text, list[Text]]:
        output = self.output
        title = heading(
            "Output",
            one_line(self.job_name)[:30],
            f'with "{one_line(self.filter_text)}"' if self.filter_text else "",
            f"of the newest {SEARCHED_CALLS:,}" if output and not output.whole else "",
        )
        if self._back is not None:
            title += Text.assemble(" · ", ("paused", "bold yellow"))
        if not output or not output.lines:
            return title, [Text(self._why_empty(), "dim")]
        end = max(len(output.lines) - (self._back or 0), height)
        return title, [self._row(*line) for line in output.lines[end - height : end]]

    def _why_empty(self) -> str:
        if not self.output:
            return one_line(self.trouble or "Reading…")
        if not self.output.whole:
            return "No recent line has that. `hostcall tail --grep` searches them all."
        return "No line has that." if self.filter_text else "There is no output."

    def _row(self, who: str, text: str | None) -> Text:
        if text is None:
            return Text(who, "yellow")
        row = Text.assemble((who, "dim"), " ", text)
        if self.filter_text:
            flags = re.IGNORECASE if self.filter_text == self.filter_text.lower() else 0
            row.highlight_regex(re.compile(re.escape(self.filter_text), flags), "not dim reverse")
        return row[self.column :] if self.column < len(row) else Text()
