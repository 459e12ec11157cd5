"""The numbers that decide which tokens a query sees exactly. Stored formats depend on PAGE and SINKS."""

PAGE = 128  # tokens in a page
HALF_PAGE = PAGE // 2
SINKS = 4  # the first positions of a sequence, which draw much of all attention and are never compressed


def first_exact(position: int, recent: int) -> int:
    """From where a query sees exactly: its own page, and `recent` tokens before its own half page."""
    return max(min(position - position % PAGE, position - position % HALF_PAGE - recent), 0)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)
