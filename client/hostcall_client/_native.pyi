from collections.abc import Callable

# The blanks of a form.
TEXT: str
TIME: str
BLOCK: str  # as in `1, 0, 0`
THREAD: str
SHORT_BLOCK: str  # as cells.index_text
SHORT_THREAD: str

def fill_forms(
    records: bytes,
    text: bytes,
    escaped: str,
    clock_offset: int,
    form_of: Callable[[int, int, int], str],
    by_time: bool,
    write: Callable[[str], None],
    /,
) -> None:
    """Writes a form for each line of `text`, filled with the same line of `escaped`.

    `form_of` takes a record's site, launch and time. Its answer serves the other records of that
    site and launch, or with `by_time` only those of that time too.
    """
