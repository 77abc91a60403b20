"""What the answers that come in pages have in common."""

from typing import TypedDict


class PageJson(TypedDict):
    """One page of a long list. `next` is the cursor of the next page, or None on the last page."""

    next: str | None
