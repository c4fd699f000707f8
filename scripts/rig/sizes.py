"""Sizes, read independently of the code under test."""

MIB = 1 << 20
GIB = 1 << 30


def to_bytes(size: str | int) -> int:
    """Read "512M" or "1.5G". A number is bytes."""
    if isinstance(size, int):
        return size
    return int(float(size[:-1]) * {"M": MIB, "G": GIB}[size[-1]])
