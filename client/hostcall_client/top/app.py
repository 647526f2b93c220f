"""The screen: its keys, its layout, and what passes between the feeds and the panes."""

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Footer, Input, Static

from hostcall_client.daemons import Daemons
from hostcall_client.top.detail_feed import DetailFeed
from hostcall_client.top.detail_panes import ErrorPane, LaunchPane, MemoryPane
from hostcall_client.top.feed import Feed, Key, key
from hostcall_client.top.job_feed import JobFeed, JobRow
from hostcall_client.top.job_pane import JobPane
from hostcall_client.top.output_feed import WIDEST, OutputFeed
from hostcall_client.top.output_pane import OutputPane

_FRAME_SECONDS = 0.2
_PAN_COLUMNS = 20


class Top(App[None]):
    """The Textual app. It gives the feeds' latest answers to the panes, five times a second."""

    TITLE = "hostcall top"
    AUTO_FOCUS = None
    ENABLE_COMMAND_PALETTE = False
    # Only the terminal's own colours, so that it suits a light one and a dark one.
    CSS = """
    Screen { overflow: hidden hidden; }
    Screen, Input, Input:focus, Footer, FooterKey, FooterKey .footer-key--description {
        background: ansi_default; color: ansi_default; background-tint: transparent;
    }
    FooterKey .footer-key--key { background: ansi_default; color: ansi_cyan; text-style: bold; }
    Static { color: ansi_yellow; text-style: bold reverse; max-height: 4; }
    OutputPane { height: 1fr; }
    Input { display: none; }
    Input > .input--cursor, Input > .input--selection {
        background: ansi_default !important; color: ansi_default !important; text-style: reverse;
    }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "choose(-1)", "Job", key_display="↑↓"),
        Binding("down,j", "choose(1)", show=False),
        Binding("home,g", "choose(-1_000_000_000)", show=False),
        Binding("end,G", "choose(1_000_000_000)", show=False),
        # With priority, so that the keys typed right behind it are text and not commands.
        Binding("slash", "filter", "Filter", priority=True),
        Binding("escape", "reset", "Clear"),
        Binding("pageup", "page(-1)", "Back", key_display="pgup"),
        Binding("pagedown", "page(1)", show=False),
        Binding("left", "pan(-1)", "Pan", key_display="←→"),
        Binding("right", "pan(1)", show=False),
        Binding("p,space", "pause", "Pause"),
        Binding("z", "zoom", "Zoom"),
        Binding("q", "quit", "Quit"),
        Binding("ctrl+c", "quit", show=False, priority=True),
    ]

    def __init__(self, connect: Sequence[str] = (), all_users: bool = False) -> None:
        super().__init__(ansi_color=True)
        places: Sequence[str | None] = connect or [None]
        self._job_feeds = [JobFeed(place, all_users) for place in dict.fromkeys(places)]
        self._detail_feed = DetailFeed(Daemons(connect=connect), None)
        self._output_feed = OutputFeed(Daemons(connect=connect), (None, ""))
        self.feeds: list[Feed[Any, Any]] = [*self._job_feeds, self._detail_feed, self._output_feed]
        self._banner = Static()
        self._jobs = JobPane()
        self._memory = MemoryPane()
        self._errors = ErrorPane()
        self._launches = LaunchPane()
        self._output = OutputPane()
        self._panes = self._jobs, self._memory, self._errors, self._launches, self._output
        self._filter = Input(placeholder="Text to look for. Enter keeps it.", compact=True)
        self._filter.can_focus = False
        self._listings: list[list[JobRow] | None] = [None] * len(self._job_feeds)
        self._chosen: Key | None = None
        self._on_screen: frozenset[Key] = frozenset()
        self._warnings = ""
        self._zoomed = False

    def compose(self) -> ComposeResult:
        yield from (self._banner, *self._panes, self._filter, Footer())

    def on_mount(self) -> None:
        for feed in self.feeds:
            feed.start()
        self._redraw()
        self.set_interval(_FRAME_SECONDS, self._redraw)

    def on_unmount(self) -> None:
        for feed in self.feeds:
            feed.close()

    def on_input_changed(self, event: Input.Changed) -> None:
        self._output.filter_text = event.value
        self._output.follow()
        self._output_feed.want((self._jobs.chosen, event.value), urgent=True)
        self._redraw()

    def on_input_submitted(self) -> None:
        self._filter.display = self._filter.can_focus = False
        self.screen.set_focus(None)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return not (action == "filter" and self._filter.has_focus)  # where a slash is text

    def action_filter(self) -> None:
        self._filter.display = self._filter.can_focus = True
        self.screen.set_focus(self._filter)

    def action_reset(self) -> None:
        self.on_input_submitted()
        self._filter.value = ""
        self._output.follow()
        self._output.column = self._errors.column = 0

    def action_choose(self, by: int) -> None:
        self._jobs.move(by)
        self._redraw()

    def action_page(self, by: int) -> None:
        self._output.page(by)
        self._redraw()

    def action_pan(self, by: int) -> None:
        column = min(max(self._output.column + by * _PAN_COLUMNS, 0), WIDEST)
        self._output.column = self._errors.column = column
        self._redraw()

    def action_pause(self) -> None:
        self._output.pause()
        self._redraw()

    def action_zoom(self) -> None:
        self._zoomed = not self._zoomed
        self._redraw()

    def _redraw(self) -> None:
        for feed in self.feeds:
            if feed.bug:
                raise feed.bug
        self._take_jobs()
        self._take_chosen()
        self._lay_out()
        for pane in self._panes:
            pane.redraw()
        on_screen = self._jobs.on_screen()
        for feed in self._job_feeds:
            feed.want(on_screen, urgent=on_screen != self._on_screen)
        self._on_screen = on_screen

    def _take_jobs(self) -> None:
        listings = [feed.latest for feed in self._job_feeds]
        if any(new is not old for new, old in zip(listings, self._listings, strict=True)):
            self._listings = listings
            rows = itertools.chain.from_iterable(filter(None, listings))
            self._jobs.show(sorted(rows, key=JobRow.order))
        warnings = "\n".join(filter(None, (feed.warning() for feed in self._job_feeds)))
        if warnings != self._warnings:
            self._warnings = warnings
            self._banner.update(Text(warnings))

    def _take_chosen(self) -> None:
        job = self._jobs.chosen
        filter_text = self._output.filter_text
        chosen = key(job) if job else None
        changed = chosen != self._chosen
        self._chosen = chosen
        self._detail_feed.want(job, urgent=changed)
        self._output_feed.want((job, filter_text), urgent=changed)
        if changed:
            self._output.follow()
        detail = self._detail_feed.latest
        output = self._output_feed.latest
        if detail and key(detail.job) != chosen:
            detail = None
        if output and (key(output.job), output.filter_text) != (chosen, filter_text):
            output = None
        self._memory.detail = self._errors.detail = self._launches.detail = detail
        self._memory.trouble = self._detail_feed.trouble
        self._output.show(output)
        self._output.job_name = job.name if job else ""
        self._output.trouble = self._output_feed.trouble

    def _lay_out(self) -> None:
        """Each pane takes what it needs, up to its share, and the output has the rest."""
        height = self.size.height
        jobs = len(self._jobs.rows or ())
        detail = self._memory.detail
        errors = len(detail.errors) if detail else 0
        self._banner.display = bool(self._warnings)
        self._jobs.display = not (jobs and self._zoomed)
        self._jobs.styles.height = 2 + min(jobs, max(height // 5, 1)) if jobs else "1fr"
        self._memory.display = bool(jobs) and not self._zoomed
        self._memory.styles.height = 2 if detail and not detail.sites else max(height * 3 // 10, 3)
        self._errors.display = bool(errors)
        self._errors.styles.height = 1 + min(errors, max(height // (3 if self._zoomed else 10), 1))
        launches = len(detail.launches) if detail else 0
        self._launches.display = bool(launches) and not self._zoomed
        self._launches.styles.height = 2 + min(launches, max(height // 10, 1))
        self._output.display = bool(jobs)
