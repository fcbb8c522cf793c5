"""Runs every check on a file. What depends only on the source or the metadata is done once."""

import pickle
from dataclasses import replace
from functools import cached_property

import numpy as np

from ggufsmith.checks.chat import Conversation, check_stops, check_template
from ggufsmith.checks.check import Check
from ggufsmith.checks.loader import check_finite, check_loader
from ggufsmith.checks.reference import Reference, Unavailable, check_logits, run_gguf, run_source
from ggufsmith.checks.tokens import check_tokens
from ggufsmith.checks.weights import check_weights
from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Model, Tensor, Type
from ggufsmith.runtime.architecture import ARCHITECTURES, architecture_of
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
        if self._source is None or any(check.status == "failed" for check in checks):
            return checks
        base = weights_of(self._source)
        if file.architecture != base.architecture:
            return [
                *checks,
                Check("weights", "failed", f"it is {file.architecture}, and its source {base.architecture}"),
            ]
        checks.append(check_weights(file, base))
        if file.architecture not in ARCHITECTURES:
            return checks

        # Rounding would hide a small fault, so a lossy file's settings are run on the source's weights.
        lossless = all(_is_lossless(tensor, base.tensors.get(name)) for name, tensor in file.tensors.items())
        relevant = (file.architecture + ".", "tokenizer.", "general.name")
        key = pickle.dumps([lossless and file.source, *(i for i in file.metadata.items() if i[0].startswith(relevant))])
        if key not in self._by_metadata:
            runnable = file if lossless else replace(base, metadata=file.metadata, source=file.source)
            self._by_metadata[key] = [*self._text_checks(file, self._source), self._logits(runnable)]
        return checks + self._by_metadata[key]

    def _text_checks(self, file: Model, source: Source) -> list[Check]:
        tokenizer = Tokenizer(file)
        tokens, limits = check_tokens(tokenizer, source)
        notes = [f"GGUF cannot express this tokenizer rule: {limit}" for limit in limits]
        self.differences = list(dict.fromkeys(self.differences + notes))
        if architecture_of(file).kind == "encoder":
            return [tokens]
        wanted = Conversation.of(source)
        return [tokens, check_template(file, tokenizer, wanted), check_stops(file, tokenizer, wanted.stops)]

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


def _is_lossless(tensor: Tensor, source: Tensor | None) -> bool:
    return tensor.type == Type.F32 or (source is not None and tensor.type == source.type)
