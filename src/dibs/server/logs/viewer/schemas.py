"""The API's descriptions of a page of a log, and of what a search has found."""

from msgspec import Struct

Pieces = list[tuple[str, bytes]]
"""Some output in order, each piece with the name of its stream."""


class Span(Struct, omit_defaults=True, gc=False):
    """Some text in one style. Colours have the form `#rrggbb`."""

    text: str
    colour: str | None = None
    background: str | None = None
    bold: bool = False
    italic: bool = False
    underline: bool = False
    struck: bool = False


class RowChange(Struct):
    """What a page has written on one row. Row 0 is where the page begins, and earlier rows are negative."""

    row: int
    drop: int | None
    """The spans replace this many characters at the end of the row, or the whole row if this is null."""
    spans: list[Span]


class LogPage(Struct, kw_only=True):
    """A part of one attempt's output, as changes to the rows that the pages before it have left."""

    start: str
    end: str
    """The cursors to pass as `before` and `after`, for the neighbouring pages."""
    offset: int
    length: int
    size: int
    """The bytes before this page, in this page, and in the whole log."""
    rows: list[RowChange]
    advance: int
    """The row on which the next page begins."""
    raw: bool
    """Whether control characters are shown and not obeyed. That is also so if obeying would cost too much."""
    growing: bool
    """Whether the attempt may write more."""
    unordered: bool
    """Whether the order between the two streams is unknown for some of the output."""
    origin: str
    """Changes if the log has started again, which makes earlier cursors useless."""


class Match(Struct):
    cursor: str
    """The place just after the match, so the page that begins there has the match on row 0."""
    offset: int
    line: str
    """The text around the match."""


class Matches(Struct):
    matches: list[Match]
    next: str | None
    """The `after` with which to search on, or null if the search has reached the end."""
    searched: int
    size: int
    """The bytes before `next`, and in the whole log."""
