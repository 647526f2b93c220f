"""HTML in which every string is text, unless `tag` made it."""

import html
from dataclasses import dataclass

from hostcall.wording.text import printable


@dataclass(frozen=True)
class Markup:
    """HTML that is safe to put in a page as it is."""

    source: str


Content = Markup | str


def tag(name: str, /, *children: Content, **attributes: str | float) -> Markup:
    """`class_` stands for `class`, and `aria_label` for `aria-label`."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(str(value))}"'
        for key, value in attributes.items()
        if value != ""
    )
    inside = "".join(c.source if isinstance(c, Markup) else _escaped(c) for c in children)
    return Markup(f"<{name}{pairs}>{inside}</{name}>")


def _escaped(text: str) -> str:
    return html.escape(printable(text))
