"""What a `Tokenizer` builds at first use: each thing once, however many threads ask for it at the same moment."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tokenmill.encode.framing import Framing
from tokenmill.encode.offsets import library_keeping_specials
from tokenmill.encode.short import ShortEncoder
from tokenmill.encode.specials import Parsed, parsing
from tokenmill.errors import UsageError
from tokenmill.jit.forks import delaying_forks
from tokenmill.spec.definition import Definition
from tokenmill.spec.models import Unigram

if TYPE_CHECKING:
    from tokenmill.encode.encoder import Encoder

Thing = TypeVar("Thing")

_MAX_CHOICES = 4  # Of `parse_special`, whose encoders are kept. Each may take a hundred megabytes.


class Engines:
    def __init__(self, definition: Definition) -> None:
        self._spec, self._config = definition.spec, definition.config
        self._lock = threading.RLock()
        self._short: dict[Parsed, ShortEncoder] = {}
        self._built: dict[str, dict[Parsed, Any]] = {"short": self._short}

    def encoder(self, parsed: Parsed) -> "Encoder":
        def build() -> "Encoder":
            from tokenmill.encode.encoder import Encoder

            return Encoder(self._spec, parse_special=parsed, dtype=np.int32)

        return self._once("encoder", build, parsed)

    def short_encoder(self, parsed: Parsed) -> ShortEncoder:
        """A microsecond counts here, hence the shortcut."""
        return self._short.get(parsed) or self._new_short_encoder(parsed)

    def _new_short_encoder(self, parsed: Parsed) -> ShortEncoder:
        return self._once("short", lambda: ShortEncoder(parsing(self._spec, parsed), self.library()), parsed)

    def library(self) -> Any:
        return self._once("library", self._spec.in_library)

    def library_parsing(self, parsed: Parsed) -> Any:
        """One that parses only these special tokens, for its spans."""
        return self._once("spans", lambda: library_keeping_specials(parsing(self._spec, parsed)), parsed)

    def roles(self) -> dict[str, int | None]:
        """The ids of "bos", "eos" and "pad". The post-processor's word counts first, as it does in `tokenize`."""

        def build() -> dict[str, int | None]:
            config = self._config.portable(self._spec)  # As saving would fill in what a bare tokenizer.json lacks.
            named = {role: config.role(role) for role in ("bos", "eos", "pad")}
            roles = {role: self.ids().get(token) if token else None for role, token in named.items()}
            before, after = self._spec.surroundings()
            with suppress(UsageError):
                after = Framing(self._spec, self._config).eos(True)
            return roles | {role: ids[0] for role, ids in (("bos", before), ("eos", after)) if len(ids) == 1}

        return self._once("roles", build)

    def ids(self) -> dict[str, int]:
        return self._once("ids", lambda: self._spec.ids)

    def tokens(self) -> dict[int, str]:
        def build() -> dict[int, str]:
            model = self._spec.model
            if isinstance(model, Unigram):  # A piece may be listed twice.
                tokens = {index: piece for index, (piece, _) in enumerate(model.vocab)}
            else:
                tokens = {index: token for token, index in model.ids.items()}
            return tokens | {token.id: token.content for token in self._spec.added_tokens}

        return self._once("tokens", build)

    def _once(self, name: str, build: Callable[[], Thing], parsed: Parsed = False) -> Thing:
        try:
            thing: Thing = self._built[name][parsed]
        except KeyError:
            pass
        else:
            return thing
        with delaying_forks(), self._lock:
            built = self._built.setdefault(name, {})
            if parsed not in built:
                built[parsed] = build()
                if len(built) > _MAX_CHOICES:
                    del built[next(iter(built))]
            thing = built[parsed]
        return thing
