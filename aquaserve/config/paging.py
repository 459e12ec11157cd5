"""The two numbers that decide which tokens a query sees exactly. Stored formats depend on both."""

PAGE = 128  # tokens in a page
SINKS = 4  # the first positions of a sequence, which draw much of all attention and are never compressed


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)
