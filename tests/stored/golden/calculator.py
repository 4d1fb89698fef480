def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    if a == 0:
        raise ValueError("no zeros")
    return a + b
