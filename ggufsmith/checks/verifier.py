"""Runs every check on a file. What depends only on the source or the metadata is done once."""

import pickle
from dataclasses import replace
from functools import cached_property

import numpy as np

from ggufsmith.checks.chat import check_stops, check_template, special_texts
from ggufsmith.checks.check import Check
from ggufsmith.checks.loader import check_finite, check_loader
from ggufsmith.checks.reference import Reference, Unavailable, check_logits, run_gguf, run_source
from ggufsmith.checks.tokens import check_tokens
from ggufsmith.checks.weights import check_weights
from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Model, Type
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer
from ggufsmith.source import Source, weights_of

_PROBE = (
    "In 1854 the engineers measured the river at three points; by spring, their tables (see p. 12) "
    "showed that the old bridge, not the weir, held the water back.\n\ndef area(r):\n    return 3.14 * r * r\n"
)
_PROBE_TOKENS = 64


class Verifier:
    def __init__(self, source: Source | None) -> None:
        self._source = source
        self._by_metadata: dict[bytes, list[Check]] = {}
        self.differences: list[str] = []  # from the source, which no GGUF file could avoid
        if source and source.conversion:
            self.differences += [difference.text for difference in source.conversion.differences]

    def check(self, file: Model) -> list[Check]:
        checks = [check_loader(file), check_finite(file)]
        if self._source is None or any(check.status != "passed" for check in checks):
            return checks
        base = weights_of(self._source)
        # Rounding would hide a small fault, so a lossy file's settings are run on the source's weights.
        lossless = all(
            t.type in (Type.F32, getattr(base.tensors.get(n), "type", None)) for n, t in file.tensors.items()
        )
        settings = [
            item for item in file.metadata.items() if item[0].startswith((file.architecture + ".", "tokenizer."))
        ]
        key = pickle.dumps([settings, file.metadata.get("general.name"), file.source if lossless else None])
        if key not in self._by_metadata:
            runnable = file if lossless else replace(base, metadata=file.metadata, source=file.source)
            self._by_metadata[key] = [*self._text_checks(file, self._source), self._logits(runnable)]
        return [*checks, check_weights(file, base), *self._by_metadata[key]]

    def _text_checks(self, file: Model, source: Source) -> list[Check]:
        tokenizer = Tokenizer(file)
        tokens, limits = check_tokens(tokenizer, source)
        self.differences += [
            text
            for limit in limits
            if (text := f"GGUF cannot express this tokenizer rule: {limit}") not in self.differences
        ]
        if conversion := source.conversion:
            template, roles, stops = (
                conversion.settings.templates.get("default"),
                conversion.settings.roles,
                conversion.stops,
            )
            roles = {role: text for role, text in roles.items() if role in ("bos", "eos")}
        else:
            original = Tokenizer(source.model)
            template, roles = source.model.get("tokenizer.chat_template", str, ""), special_texts(original)
            stops = sorted(original.stops)
        if file.get(".attention.causal", bool, True):
            return [tokens, check_template(file, tokenizer, template, roles), check_stops(file, tokenizer, stops)]
        return [tokens]

    def _logits(self, model: Model) -> Check:
        if isinstance(reference := self._reference, str):
            return Check("logits", "skipped", reference)
        try:
            return check_logits(model, reference)
        except InputError as error:
            return Check("logits", "failed", f"its settings do not fit its source's weights: {error}")

    @cached_property
    def _reference(self) -> Reference | str:
        """Or why there is none."""
        assert self._source is not None
        model, conversion = self._source.model, self._source.conversion
        count = min(_PROBE_TOKENS, model.get(".context_length", int))
        ids = np.array(Tokenizer(model).encode(_PROBE)[:count])
        try:
            return run_source(conversion, ids) if conversion else run_gguf(weights_of(self._source), ids)
        except Unavailable as reason:
            return str(reason)
