"""From a corpus or its counts to a smaller tokenizer: what must stay, and the definition round what is kept."""

import string
from collections.abc import Iterable

import numpy as np

from tokenmill import progress
from tokenmill.counts.counts import Counts, Sources, WordSettings, get_settings
from tokenmill.counts.mixture import count_mixture
from tokenmill.counts.runs import WordCounts
from tokenmill.encode.encoder import Encoder
from tokenmill.errors import UsageError
from tokenmill.execution.compiling import expecting
from tokenmill.jit.kernels import uses
from tokenmill.models.algorithms import get_encoder_class, get_pruner, get_trainer
from tokenmill.models.alphabet import ROLES, add_affixes, count_characters, rank_characters
from tokenmill.spec.definition import Definition
from tokenmill.spec.models import BYTE_TOKENS, Model, WordPiece
from tokenmill.spec.spec import Spec
from tokenmill.spec.steps import BYTE_CHARACTERS, SPACE, Other
from tokenmill.tokenizer.check import check
from tokenmill.tokenizer.tokenizer import Tokenizer
from tokenmill.training.base import name_base
from tokenmill.training.selection import Stage, estimate_keeping, require_memory
from tokenmill.training.train import TrainingOptions, describe_words
from tokenmill.types import Json

_ALWAYS_KEPT = string.printable + SPACE  # A corpus may lack some of these, but hardly any use of a model does.


def prune_tokenizer(sources: Sources, base: Definition, size: int, options: TrainingOptions) -> Tokenizer:
    """Counts, selects, prunes, checks and saves."""
    _require_prunable(base, size)
    model, resources = base.spec.model, options.run.resources
    saved_splits = (get_settings(source).split for source in sources.values() if isinstance(source, Counts))
    settings = WordSettings.of(base.spec, options.split or next(saved_splits, options.usual_split))
    if settings.rules:
        progress.note(
            "this pipeline never splits text, so words are counted as for training, and a token that spans them counts "
            "as unused; --split pipeline counts it"
        )
    max_words = options.max_words or get_trainer(model).MAX_WORDS.get(settings.split)
    later_steps = expecting(
        resources, Stage, prune_definition, get_pruner(model).prune, Encoder, get_encoder_class(model)
    )
    with later_steps, count_mixture(sources, settings, options.weighting, options.run) as mixture:
        stage = Stage([mixture.counts], estimate_keeping(model, size), resources, max_words)
        require_memory([stage], resources)
        words, history = stage.take(), describe_words(mixture, stage.figures, max_words)
        if options.weighting:
            history["sources"] = mixture.describe()
        made = prune_definition(base, words, size, resources.threads, history)
        check(made, mixture.sample)
        tokenizer = Tokenizer(made)
        if options.output:
            tokenizer.save(options.output, overwrite=options.overwrite)
    saved = f", saved in {options.output}" if options.output else ""
    progress.note(f"kept {size:,} of the {model.name} tokenizer's {base.spec.id_count:,} tokens{saved}")
    return tokenizer


def _require_prunable(base: Definition, size: int) -> None:
    """The checks that need no corpus."""
    spec, ids = base.spec, base.spec.ids
    if not spec.model.has_pieces:
        raise UsageError(f"a {spec.model.name} tokenizer has no pieces to fall back on; train one with --like instead")
    if len(set(ids.values())) < len(ids):
        raise UsageError(
            "some of this tokenizer's tokens share an id, so it cannot be renumbered; train one with --like"
        )
    if size >= spec.id_count:
        raise UsageError(
            f"this tokenizer has {spec.id_count:,} tokens already; give a smaller --vocab-size, or extend it"
        )
    _require_size(_find_structural_ids(base, ids), size)


@uses(count_characters)
def prune_definition(base: Definition, words: WordCounts, size: int, threads: int, history: Json) -> Definition:
    """`base` with the `size` tokens that `words` need most."""
    spec, model, ids = base.spec, base.spec.model, base.spec.ids
    fixed, candidates = _find_structural_ids(base, ids), _find_candidates(spec)
    alphabet = _ALWAYS_KEPT if _has_bytes(spec) else [*_ALWAYS_KEPT, *rank_characters(count_characters(*words))]
    fixed |= candidates & {ids[token] for token in _list_affixed_forms(model, alphabet) if token in ids}
    _require_size(fixed, size)

    # The pruner sees ids without gaps. Added tokens that lie outside the model stay there, after it.
    outside = sorted(token.id for token in spec.added_tokens if token.id >= model.id_count)
    inside = np.array(sorted(candidates | fixed.difference(outside)))
    dense = model if len(inside) == model.id_count else model.only(inside.tolist())
    with progress.phase("choosing tokens"):
        kept = get_pruner(model).prune(dense, *words, np.isin(inside, list(fixed)), size - len(outside), threads)
    old_ids = (*inside[kept].tolist(), *outside)
    if len(old_ids) < size:
        raise UsageError(f"only {len(old_ids):,} tokens of this tokenizer can be reached; ask for at most that many")

    smaller = dense.only(kept.tolist())
    if not _has_bytes(spec) and (lost := len(_list_characters(model) - _list_characters(smaller))):
        progress.note(f"characters that the corpus lacks have lost their tokens, and are now unknown: {lost:,}")
    moved = {old: new for new, old in enumerate(old_ids)}
    history = history | {"pruned_from": spec.id_count} | name_base(base)
    return Definition(spec.with_model(smaller, moved=moved), base.config, history, old_ids=old_ids)


def _find_structural_ids(base: Definition, ids: dict[str, int]) -> set[int]:
    """Added tokens, those that the pipeline needs, and the bytes."""
    spec = base.spec
    tokens = [*base.reserved_tokens(), *_list_affixed_forms(spec.model, BYTE_CHARACTERS * spec.is_byte_level)]
    referenced = {index for token, index in spec.referenced_tokens() if token not in ids}
    return {ids[token] for token in tokens if token in ids} | referenced.intersection(ids.values())


def _require_size(fixed: set[int], size: int) -> None:
    if len(fixed) > size:
        raise UsageError(
            f"a vocabulary of {size:,} cannot hold the added and single-character or byte tokens that have to stay; "
            f"raise --vocab-size to at least {len(fixed):,}"
        )


def _find_candidates(spec: Spec) -> set[int]:
    """The model's ids. BERT splits text at punctuation and round Han, so it never uses `[unused0]` or `##,`."""
    if not isinstance(spec.model, WordPiece) or spec.pre_tokenizer != Other("BertPreTokenizer"):
        return set(spec.model.ids.values())
    steps, prefix = spec.text_steps().in_library(), spec.model.continuing_subword_prefix

    def is_in_a_word(token: str) -> bool:
        word = f"a{token[len(prefix) :]}" if token.startswith(prefix) else token
        text = steps.normalizer.normalize_str(word) if spec.normalizer else word
        return [found for found, _ in steps.pre_tokenizer.pre_tokenize_str(text)] == [word]

    return {index for token, index in spec.model.vocab.items() if is_in_a_word(token)}


def _has_bytes(spec: Spec) -> bool:
    return spec.is_byte_level or (spec.model.byte_fallback and spec.model.ids.keys() >= set(BYTE_TOKENS))


def _list_affixed_forms(model: Model, characters: Iterable[str]) -> set[str]:
    """The characters as tokens, at each place in a word."""
    return {add_affixes(model.affixes, character, role) for character in characters for role in range(ROLES)}


def _list_characters(model: Model) -> set[str]:
    return {token for token in model.ids if len(token) == 1}
