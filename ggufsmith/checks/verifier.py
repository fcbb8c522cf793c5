"""The checks that need no text to measure on. What depends only on the source or the metadata is done once."""

import pickle
from dataclasses import replace
from functools import cached_property

import numpy as np

from ggufsmith.checks.chat import Conversation, check_stops, check_template
from ggufsmith.checks.check import Check
from ggufsmith.checks.decoding import check_decoding
from ggufsmith.checks.keys import check_keys, user_keys, with_keys_of
from ggufsmith.checks.loader import check_finite, check_loader
from ggufsmith.checks.pairs import check_pairs
from ggufsmith.checks.reference import Reference, Unavailable, check_logits, run_gguf, run_source
from ggufsmith.checks.tokens import check_tokens, texts_for
from ggufsmith.checks.weights import check_weights
from ggufsmith.core.errors import InputError
from ggufsmith.core.marks import USER_KEYS
from ggufsmith.core.model import Model, Tensor, Type
from ggufsmith.runtime.architectures import can_run, generates
from ggufsmith.runtime.evaluation.pooling import is_reranker
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer
from ggufsmith.source import Source, weights_of

_PROBE = (
    "In 1854 the engineers measured the river at three points; by spring, their tables (see p. 12) "
    "showed that the old bridge, not the weir, held the water back.\n\ndef area(r):\n    return 3.14 * r * r\n"
)
_PROBE_TOKENS = 64


def check_alone(file: Model) -> list[Check]:
    """What can be told without a source."""
    checks = [check_loader(file), check_finite(file)]
    if checks[0].status == "passed" and generates(file) and (own := Conversation.stored_in(file)).templates:
        checks.append(check_template(own, own))
    return checks


class Verifier:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._by_metadata: dict[bytes, list[Check]] = {}
        self.differences = (
            [difference.text for difference in source.conversion.differences] if source.conversion else []
        )

    def check(self, file: Model) -> list[Check]:
        checks = [check_loader(file), check_finite(file)]
        if any(check.status == "failed" for check in checks):
            return checks
        base = weights_of(self._source)
        if file.architecture != base.architecture:
            return [
                *checks,
                Check("weights", "failed", f"it is {file.architecture}, and its source {base.architecture}"),
            ]
        checks.append(check_weights(file, base))
        if not can_run(file):
            return checks

        lossless = all(_is_lossless(tensor, base.tensors.get(name)) for name, tensor in file.tensors.items())
        relevant = (file.architecture + ".", "tokenizer.", "general.name", "general.sampling.", USER_KEYS)
        key = pickle.dumps([lossless and file.source, *(i for i in file.metadata.items() if i[0].startswith(relevant))])
        if key not in self._by_metadata:
            self._by_metadata[key] = self._metadata_checks(file, base, lossless)
        return checks + self._by_metadata[key]

    def _metadata_checks(self, file: Model, base: Model, lossless: bool) -> list[Check]:
        """What the user set is compared with nothing, but must still work."""
        source = self._source
        changed = user_keys(file, base)
        converted = with_keys_of(file, base, changed)
        tokens, limits = check_tokens(tokenizer := Tokenizer(converted), source)
        notes = [f"GGUF cannot express this tokenizer rule: {limit}" for limit in limits]
        notes += [f"the user set {key}" for key in changed]
        self.differences = list(dict.fromkeys(self.differences + notes))

        checks = [check_keys(converted, base), tokens]
        if generates(base):
            checks.append(check_decoding(tokenizer, texts_for(source)))
            checks.append(check_template(Conversation.stored_in(file), Conversation.of(source, file, changed)))
            checks.append(check_stops(file, converted, source))
        if is_reranker(base) and checks[0].status == "passed":
            checks.append(check_pairs(converted, source))
        # Rounding would hide a small fault, so a lossy file's settings are run on the source's weights.
        runnable = converted if lossless else replace(base, metadata=converted.metadata, source=file.source)
        return [*checks, self._logits(runnable)]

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
        model = self._source.model
        conversion = self._source.conversion
        count = min(_PROBE_TOKENS, model.get(".context_length", int))
        ids = np.array(Tokenizer(model).encode(_PROBE)[:count])
        try:
            return run_source(conversion, ids) if conversion else run_gguf(weights_of(self._source), ids)
        except Unavailable as reason:
            return str(reason)


def _is_lossless(tensor: Tensor, source: Tensor | None) -> bool:
    return tensor.type == Type.F32 or (source is not None and tensor.type == source.type)
