"""All that decides the items of a mix, ready for JSON, and how two such records differ.

Saved mixes and checkpoints hold these records, so their keys are a stored format.
"""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import zip_longest

from tokenmill.dataset.blocks import Blocks, numbers_of, options_of, packing_of
from tokenmill.dataset.schedule import Schedule
from tokenmill.progress import format_count
from tokenmill.types import Json


def record_blocks(blocks: Blocks) -> Json:
    """`identity` stands for the documents and their order, wherever their stores lie."""
    packing, numbers = packing_of(blocks), numbers_of(blocks)
    reader = packing.reader
    options = {name: list(value) if isinstance(value, tuple) else value for name, value in options_of(blocks).items()}
    documents = {"identity": reader.identity, "documents": reader.documents, "tokens": reader.tokens}
    return {**documents, "options": options, "blocks": packing.blocks, "slice": _list_range(numbers)}


def record_mix(sources: Mapping[str, Blocks], schedule: Schedule, items: range) -> Json:
    """Weights become exact shares, such as "7/10", since their unit changes no item."""
    return {
        "sources": [{"name": name, **record_blocks(blocks)} for name, blocks in sources.items()],
        "seed": schedule.seed,
        "phases": [
            {"first_item": first, "shares": [str(weight / sum(weights)) for weight in weights]}
            for first, weights in schedule.phases
        ],
        "items": _list_range(items),
    }


def _list_range(numbers: range) -> list[int]:
    return [numbers.start, numbers.stop, numbers.step]


def compare_blocks(old: Json, new: Json, subject: str) -> Iterator[str]:
    """Each difference as a clause of a sentence."""
    if old["identity"] != new["identity"]:
        was, now = (
            f"{format_count(each['documents'], 'document')} with {format_count(each['tokens'], 'token')}"
            for each in (old, new)
        )
        other = "other documents, another order of them, or a store that has changed"
        yield f"{subject} had {was}, and now has {now}" if was != now else f"{subject} has {other}"
    elif old["options"] == new["options"] and old["blocks"] != new["blocks"]:
        yield f"{subject} was packed into {format_count(old['blocks'], 'block')}, and now into {new['blocks']:,}"
    elif old["options"] == new["options"] and range(*old["slice"]) != range(*new["slice"]):
        yield f"{subject} was the blocks {_format_slice(old['slice'])}, and is now {_format_slice(new['slice'])}"
    for name in old["options"] | new["options"]:
        if (before := old["options"].get(name)) != (after := new["options"].get(name)):
            yield f"{subject} had {name}={before!r}, and now has {name}={after!r}"


def compare_mixes(old: Json, new: Json) -> Iterator[str]:
    """As `compare_blocks`. The length comes last, as it often follows from the rest."""
    old_names, names = ([source["name"] for source in each["sources"]] for each in (old, new))
    if old_names != names:
        yield f"the sources were {', '.join(map(repr, old_names))}, and are now {', '.join(map(repr, names))}"
        return
    for before, after in zip(old["sources"], new["sources"], strict=True):
        yield from compare_blocks(before, after, f"the source {after['name']!r}")
    if old["seed"] != new["seed"]:
        yield f"the seed was {old['seed']}, and is now {new['seed']}"
    for number, (before, after) in enumerate(zip_longest(old["phases"], new["phases"])):
        if not before or not after:
            yield f"phase {number}, from item {(before or after)['first_item']:,}, is {'gone' if before else 'new'}"
        elif before["first_item"] != after["first_item"]:
            yield f"phase {number} started at item {before['first_item']:,}, and now at {after['first_item']:,}"
        elif before["shares"] != after["shares"]:
            shares = zip(names, before["shares"], after["shares"], strict=True)
            name, was, now = next(each for each in shares if each[1] != each[2])
            if (rounded := [f"{float(Fraction(share)):.4g}" for share in (was, now)])[0] != rounded[1]:
                was, now = rounded
            yield f"in phase {number}, the share of {name!r} was {was}, and is now {now}"
    if range(*old["items"]) != range(*new["items"]):
        yield f"the items were {_format_slice(old['items'])}, and are now {_format_slice(new['items'])}"


def is_extension(old: Json, new: Json) -> bool:
    """Whether a mix starts with all the items of another: it is longer, and any further phase starts after those."""
    before, after = range(*old["items"]), range(*new["items"])
    if not before or after[: len(before)] != before:
        return False
    last = max(before[0], before[-1])
    was, now = (
        each | {"items": old["items"], "phases": [phase for phase in each["phases"] if phase["first_item"] <= last]}
        for each in (old, new)
    )
    return not any(compare_mixes(was, now))


def join_differences(differences: Sequence[str], shown: int = 3) -> str:
    rest = [format_count(len(differences) - shown, "more difference")] if differences[shown:] else []
    return "; ".join([*differences[:shown], *rest])


def _format_slice(numbers: Sequence[int]) -> str:
    start, stop, step = numbers
    return f"{start:,} to {stop:,}" + (f" in steps of {step:,}" if step != 1 else "")
