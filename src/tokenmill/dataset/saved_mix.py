"""A mix's folder: its record, and a saved view for each source that is one. See docs/formats.md."""

import re
from collections.abc import Mapping
from fractions import Fraction

from tokenmill.dataset.blocks import Blocks, packing_of
from tokenmill.dataset.recipe import compare_blocks, compare_mixes, join_differences, record_blocks, record_mix
from tokenmill.dataset.schedule import Phase, Schedule
from tokenmill.dataset.tokens import Tokens
from tokenmill.errors import TokenmillError
from tokenmill.files.folders import Folder, LocalFolder, RemoteFolder
from tokenmill.store import saved_view
from tokenmill.store.reader import Documents
from tokenmill.store.view import View
from tokenmill.types import Json

MIX = saved_view.Kind("mix", 1, "make the mix again, and save it with overwrite=True")
RECORD = "mix.json"  # Written last: a folder without it is no mix.

_VIEW_FOLDER = re.compile(r"view-[0-9a-f]{16}")


def holds_mix(folder: Folder) -> bool:
    return folder.size(RECORD) is not None


def save_mix(sources: Mapping[str, Blocks], schedule: Schedule, items: range, folder: Folder, overwrite: bool) -> None:
    """An earlier mix stays whole until the record is replaced, since other documents get another subfolder."""
    record, readers = record_mix(sources, schedule, items), [packing_of(blocks).reader for blocks in sources.values()]
    saved_view.require_lasting([store for reader in readers for store in reader.stores], MIX)
    if _is_saved(folder, record, overwrite):
        return
    with saved_view.lock_folder(folder):
        if _is_saved(folder, record, overwrite):  # Another process was first.
            return
        views = {}
        for source, reader in zip(record["sources"], readers, strict=True):
            source["stores"] = saved_view.pin_stores(folder, reader.stores)
            if isinstance(reader, View):  # A new one, without what curating removed.
                source["view"] = name = f"view-{reader.identity}"
                views[name] = View(reader.base, reader.numbers, reader.name, reader.splits, reader.tokens)
        for name, view in views.items():
            saved_view.save_view(view, _subfolder(folder, name), overwrite=True)
        saved_view.write_record(folder, MIX, record)
        for name in folder.sizes():
            if _VIEW_FOLDER.fullmatch(name) and name not in views:
                folder.remove(folder.sizes(name))


def _is_saved(folder: Folder, record: Json, overwrite: bool) -> bool:
    """Whether there is nothing to write. Refuses a folder with anything but what a killed save left, or a mix."""
    others = sorted(name for name in folder.sizes() if not name.startswith(".") and not _VIEW_FOLDER.fullmatch(name))
    if RECORD not in others:
        if others:
            raise TokenmillError(f"{folder} already holds {others[0]}, and no mix; choose another folder")
        return False
    if not overwrite and (differences := [*compare_mixes(saved_view.read_record(folder, MIX), record)]):
        raise TokenmillError(
            f"{folder} holds another mix: {join_differences(differences)}. To go on with its items, open it with "
            "Mix.load; else choose another folder, or give overwrite=True"
        )
    return not overwrite and _opens(folder)


def _opens(folder: Folder) -> bool:
    """Its stores may have moved without it. Saving it again then points it to them, and changes no item."""
    try:
        open_mix(folder)
    except TokenmillError:
        return False
    return True


def open_mix(folder: Folder) -> tuple[dict[str, Blocks], Schedule, range]:
    if not holds_mix(folder):
        raise TokenmillError(f"{folder} is not a saved mix, as it has no {RECORD}; give the folder of Mix.save")
    record = saved_view.read_record(folder, MIX)
    sources = {source["name"]: _open_source(folder, source) for source in record["sources"]}
    phases = [Phase(phase["first_item"], list(map(Fraction, phase["shares"]))) for phase in record["phases"]]
    return sources, Schedule(list(map(len, sources.values())), phases, record["seed"]), range(*record["items"])


def _open_source(folder: Folder, source: Json) -> Blocks:
    reader: Documents = saved_view.open_stores(folder, source["stores"], MIX)
    for store in reader.stores:
        store.check_sizes()
    if name := source.get("view"):
        if not saved_view.holds_view(view := _subfolder(folder, name)):
            raise TokenmillError(f"{view} is missing; restore it from a copy, or {MIX.remedy}")
        reader = saved_view.open_view(view)
    numbers = range(*source["slice"])
    blocks = Tokens(reader).blocks(**source["options"], quiet=True)
    blocks = (
        blocks[numbers.start : numbers.stop if numbers.stop >= 0 else None : numbers.step] if numbers else blocks[:0]
    )
    if differences := [*compare_blocks(source, record_blocks(blocks), f"the source {source['name']!r}")]:
        raise TokenmillError(f"{folder} no longer gives its items: {join_differences(differences)}; {MIX.remedy}")
    return blocks


def _subfolder(folder: Folder, name: str) -> Folder:
    return LocalFolder(folder.path / name) if isinstance(folder, LocalFolder) else RemoteFolder(folder.url_of(name))
