"""Fetches a tokenizer's files from the Hugging Face Hub. A name may be pinned, as `org/model@revision`."""

from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import (
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    list_repo_files,
    try_to_load_from_cache,
)

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.spec.presets import PRESETS, match_preset
from tokenmill.tokenizer.folder import (
    ADDED_TOKENS,
    CONFIG,
    MERGES,
    MODEL_CONFIG,
    MORE_TEMPLATES,
    ROLES,
    SPEC,
    TEKKEN,
    TEMPLATE,
    VOCABULARY,
    WORD_PIECES,
)

_MAIN_FILES = (
    SPEC,
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "spm.model",
    TEKKEN,
    VOCABULARY,
    WORD_PIECES,
)
_OTHER_FILES = (CONFIG, ROLES, MODEL_CONFIG, ADDED_TOKENS, TEMPLATE)


class _Repository(NamedTuple):
    name: str
    revision: str | None  # A branch, a tag or a commit.

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def find_cached(self, file: str) -> object:
        """Its path; None if it was never asked for; another object if the commit is known to lack it."""
        return try_to_load_from_cache(self.name, file, revision=self.revision)


def download(source: str, *, as_base: bool) -> Path:
    """The cache folder with the model's tokenizer files. `as_base` says whether a preset could stand in for it."""
    name, _, revision = source.partition("@")
    repository = _Repository(name, revision or None)
    try:
        with progress.phase(f"fetching {repository}"):
            return _find_offline(repository) or _download(repository)
    except errors.GatedRepoError:
        problem = "is gated on the Hub; accept its licence there and run `hf auth login`"
    except errors.RevisionNotFoundError:
        problem = "names a revision that the Hub does not have; after the @, give a branch, a tag or a commit"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a local path nor a Hub model that you can read; check the name, or run `hf auth login`"
    except FileNotFoundError as error:
        problem = str(error)
    except Exception as error:  # The client passes on the errors of whichever HTTP library it runs on.
        problem = f"could not be fetched from the Hub ({' '.join(str(error).split())[:200]}); try again"
    raise TokenmillError(f"{repository} {problem}{_suggest_alternative(name, as_base)}")


def _find_offline(repository: _Repository) -> Path | None:
    """The cached folder, if there is one and the Hub cannot be reached. An error status is no sign of being offline."""
    cached = [path for name in _MAIN_FILES if isinstance(path := repository.find_cached(name), str)]
    if not cached or _is_hub_reachable(repository):
        return None
    unknown = [name for name in (CONFIG, TEMPLATE) if repository.find_cached(name) is None]
    if CONFIG in unknown and Path(cached[0]).name != SPEC:  # The class that it names may renumber such a vocabulary.
        raise FileNotFoundError(
            f"cannot be fetched, and the cache lacks its {CONFIG}, which may change the ids; run this once with a "
            f"connection, or give the file {cached[0]} to take it as it is"
        )
    if unknown:
        progress.note(
            f"offline, so {repository} comes from the cache, which has never fetched its {' or '.join(unknown)}; "
            "its chat template or the roles of its tokens may be missing"
        )
    return Path(cached[0]).parent


def _is_hub_reachable(repository: _Repository) -> bool:
    try:
        get_hf_file_metadata(hf_hub_url(repository.name, SPEC, revision=repository.revision))
    except Exception as error:
        return _get_status(error) is not None
    return True


def _get_status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _download(repository: _Repository) -> Path:
    main = next(filter(None, (_fetch(repository, name) for name in _MAIN_FILES)), None)
    if main is None:
        raise FileNotFoundError("has no tokenizer.json or other vocabulary on the Hub; check the name")
    for name in (*_OTHER_FILES, *[MERGES] * (main.name == VOCABULARY)):
        if repository.find_cached(name) is None:  # The cache also knows which files a commit lacks.
            _fetch(repository, name)
    for name in _list_extra_templates(repository) if main.with_name(TEMPLATE).exists() else ():
        _fetch(repository, name)
    return main.parent


def _fetch(repository: _Repository, name: str) -> Path | None:
    """None only if the Hub has said that there is no such file. Its client retries a request that fails."""
    try:
        return Path(hf_hub_download(repository.name, name, revision=repository.revision))
    except errors.LocalEntryNotFoundError as error:
        # A mirror's 404 lacks the header by which the client tells a missing file from a failure.
        if _get_status(error.__cause__) == HTTPStatus.NOT_FOUND or repository.find_cached(name) is not None:
            return None
        raise FileNotFoundError(
            f"is not a local path, and the Hub did not serve its {name}; check the name and the connection, and rerun"
        ) from error
    except errors.EntryNotFoundError:
        return None


def _list_extra_templates(repository: _Repository) -> list[str]:
    try:
        names = list_repo_files(repository.name, revision=repository.revision)
        return [name for name in names if name.startswith(f"{MORE_TEMPLATES}/")]
    except Exception:
        progress.note(f"the Hub did not list the files of {repository}, so some {MORE_TEMPLATES} may be missing")
        return [f"{MORE_TEMPLATES}/tool_use.jinja"]  # The only one that is ever chosen without being named.


def _suggest_alternative(repository: str, as_base: bool) -> str:
    preset = repository if repository in PRESETS else match_preset(repository)
    if not as_base:
        return f" (the preset {preset} has no vocabulary: train one with --like {preset})" if preset else ""
    if preset:
        return f", or use the preset --like {preset}, which has its pipeline and needs no download"
    return f", or use a preset: {', '.join(PRESETS)}"
