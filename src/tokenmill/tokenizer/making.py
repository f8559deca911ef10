"""What `train`, `extend` and the drop-ins share: from checked options to a checked, saved tokenizer."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenmill import progress
from tokenmill.corpus.corpus import Corpus
from tokenmill.counts.counts import Counts, settings_of
from tokenmill.counts.settings import SPLITS
from tokenmill.errors import local_path, require_choice, require_integer
from tokenmill.execution.resources import Resources
from tokenmill.models.recipe import Recipe
from tokenmill.spec.base import Base
from tokenmill.tokenizer.assemble import with_model
from tokenmill.tokenizer.check import check
from tokenmill.tokenizer.extension import describe_new_tokens
from tokenmill.tokenizer.folder import check_output
from tokenmill.tokenizer.learning import learn
from tokenmill.tokenizer.tokenizer import Tokenizer


def optional_integer(name: str, value: object) -> int | None:
    return None if value is None else require_integer(name, value)


@dataclass(frozen=True)
class TrainingOptions:
    """How to count and run, and where to save."""

    split: str | None  # None is what saved counts were made with, else `usual_split`.
    max_words: int | None
    work_dir: Path | None
    resources: Resources
    cluster: Any
    output: Path | None
    overwrite: bool
    usual_split: str = "auto"

    @classmethod
    def of(
        cls,
        split: str | None = None,
        max_words: int | None = None,
        work_dir: object = None,
        threads: int | None = None,
        memory: int | str | None = None,
        cluster: Any = None,
        output: object = None,
        overwrite: bool = False,
    ) -> "TrainingOptions":
        """Checks the user's options, and that the output can be written."""
        plan = cls(
            None if split is None else require_choice("split", split, SPLITS),
            optional_integer("max_words", max_words),
            None if work_dir is None else local_path("work_dir", work_dir),
            Resources.of(threads, memory),
            cluster,
            None if output is None else local_path("output", output),
            overwrite,
        )
        if plan.output:
            check_output(plan.output, overwrite=overwrite)
        return plan


def make(
    source: Corpus | Counts,
    base: Base,
    recipe: Recipe,
    plan: TrainingOptions,
    *,
    add: int | None = None,
    live: Any = None,
) -> Tokenizer:
    """Trains a model for `base`, or with `add` extends its own. The counts are kept until the result is safe."""
    with learn(
        source,
        base.spec,
        recipe,
        split=plan.split or (settings_of(source).split if isinstance(source, Counts) else plan.usual_split),
        max_words=plan.max_words,
        work_dir=plan.work_dir,
        resources=plan.resources,
        cluster=plan.cluster,
        add=add,
        live=live,
    ) as learned:
        made = with_model(base, learned.model, learned.summary)
        if add is not None:
            new_tokens = describe_new_tokens(base.spec, made.spec)
            made = replace(made, history={**made.history, "new_tokens": len(new_tokens)}, new_tokens=new_tokens)
        check(made, learned.sample)
        tokenizer = Tokenizer(made)
        if plan.output:
            tokenizer.save(plan.output, overwrite=plan.overwrite)
    verb = "trained" if add is None else f"added {len(made.new_tokens):,} tokens, giving"
    saved = f", saved in {plan.output}" if plan.output else ""
    progress.note(f"{verb} a {learned.model['type']} tokenizer of {tokenizer.vocab_size:,} tokens{saved}")
    return tokenizer
