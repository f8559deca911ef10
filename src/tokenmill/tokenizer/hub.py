"""Fetches a tokenizer's files from the Hugging Face Hub."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import errors, hf_hub_download, list_repo_files

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.spec.presets import PRESETS, matching_preset
from tokenmill.tokenizer.folder import CONFIG, MORE_TEMPLATES, ROLES, SPEC, TEMPLATE

_MAIN_FILES = (SPEC, "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")


def download(repository: str, *, as_base: bool) -> Path:
    """The cache folder with the model's tokenizer files. `as_base` says whether a preset could stand in for it."""
    try:
        with progress.phase(f"fetching {repository}"):
            return _download(repository)
    except errors.GatedRepoError:
        problem = "is gated on the Hub; accept its licence there and run `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a local path nor a Hub model that you can read; check the name, or run `hf auth login`"
    except FileNotFoundError as error:
        problem = str(error)
        if isinstance(error, errors.LocalEntryNotFoundError):
            problem = "is not a local path, and the Hub did not serve it; check the name and the connection"
    except Exception as error:  # The client passes on the errors of whichever HTTP library it runs on.
        problem = f"could not be fetched from the Hub ({' '.join(str(error).split())[:200]}); try again"
    raise TokenmillError(f"{repository} {problem}{_alternative(repository, as_base)}")


def _download(repository: str) -> Path:
    main = next(filter(None, (_fetch(repository, name) for name in _MAIN_FILES)), None)
    if main is None:
        raise FileNotFoundError("has no tokenizer.json or SentencePiece model on the Hub; give a model that has one")
    for name in (CONFIG, ROLES, "config.json"):
        _fetch_optional(repository, name)
    if _fetch_optional(repository, TEMPLATE):
        with suppress(OSError):  # Offline, the cache holds what there is.
            for name in list_repo_files(repository):
                if name.startswith(f"{MORE_TEMPLATES}/"):
                    _fetch(repository, name)
    return main.parent


def _fetch(repository: str, name: str) -> Path | None:
    try:
        return Path(hf_hub_download(repository, name))
    except errors.LocalEntryNotFoundError:
        raise
    except errors.EntryNotFoundError:
        return None


def _fetch_optional(repository: str, name: str) -> Path | None:
    """Offline, a file that is not in the cache counts as absent."""
    try:
        return _fetch(repository, name)
    except errors.LocalEntryNotFoundError:
        return None


def _alternative(repository: str, as_base: bool) -> str:
    preset = repository if repository in PRESETS else matching_preset(repository)
    if not as_base:
        return f" (the preset {preset} has no vocabulary: train one with --like {preset})" if preset else ""
    if preset:
        return f", or use the preset --like {preset}, which has its pipeline and needs no download"
    return f", or use a preset: {', '.join(PRESETS)}"
