"""A corpus as the arguments that it was given in: each path, folder, glob, table or iterable on its own."""

import os
from copy import copy
from typing import Any, Unpack

from tokenmill.corpus.corpus import Corpus, Reading, _Location
from tokenmill.storage.remote import shown


def arguments_of(source: Any, **reading: Unpack[Reading]) -> list[tuple[str, Corpus]]:
    """A corpus for each, under a name that tells it from the others. Locations lose the folder that they share."""
    whole = Corpus(source, **reading)
    places = [shown(given.name).rstrip("/") for given, _ in whole._inputs if isinstance(given, _Location)]
    shared = os.path.commonprefix(places)  # noqa: RUF071
    folder = shared[: max(shared.rfind("/"), shared.rfind(os.sep)) + 1]
    named: dict[str, Corpus] = {}
    for number, (given, made_of) in enumerate(whole._inputs, 1):
        name = places.pop(0).removeprefix(folder) if isinstance(given, _Location) else given.name
        named[f"{name} ({number})" if name in named else name] = single = copy(whole)
        single._inputs = [(given, made_of)]
    return list(named.items())
