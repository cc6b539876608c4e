"""The arithmetic of covering a size with tiles."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
