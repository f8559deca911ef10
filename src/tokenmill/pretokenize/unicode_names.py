"""Compares the recorded names of Unicode tables. Reading a store does that, so this does not load `tokenizers`."""

UNRECORDED = "0.x"  # Releases that recorded no name ran only beside 0.x.


def describe_difference(*names: str | None) -> str | None:
    """None if the names, all of one pipeline, may stand for the same tables."""
    known = [name or UNRECORDED for name in names]
    fullest = max(known, key=len, default="")
    if other := next((name for name in known if not fullest.startswith(name)), None):
        first, second = sorted((fullest, other), key=known.index)
        return f"different Unicode tables (tokenizers {first} and {second}), which treat some rare characters otherwise"
    return None
