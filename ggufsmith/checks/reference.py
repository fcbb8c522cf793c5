"""Runs the source in transformers, and finds the first layer at which a model departs from it."""

import importlib.util
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ggufsmith.checks.check import Check
from ggufsmith.core.memory import available_memory
from ggufsmith.core.model import Floats, Ints, Model, Type
from ggufsmith.core.threads import thread_count
from ggufsmith.quant.rounding.fold import EMBEDDING
from ggufsmith.quant.tensors import with_types
from ggufsmith.runtime.architectures import network_for
from ggufsmith.runtime.backends.choice import HOST_BACKEND
from ggufsmith.runtime.evaluation.pooling import is_reranker, label_logits, pool
from ggufsmith.runtime.modules.rope import Rope
from ggufsmith.runtime.passes.layers import run_layer
from ggufsmith.runtime.passes.logits import Output

if TYPE_CHECKING:
    from ggufsmith.convertor.conversion import Conversion

_LIBRARIES = 10**9  # bytes that torch and transformers take
TOLERANCE = 2e-3  # of each token's own size, for three tokens in four: a near tie between experts may go either way


@dataclass(frozen=True)
class Reference:
    ids: Ints
    streams: list[Floats]  # before each layer
    result: Floats  # logits, a reranker's scores, or an encoder's last states


class Unavailable(Exception):
    """transformers cannot run this source here. The message says why."""


def reference_memory(model: Model) -> int:
    return 6 * model.parameters + _LIBRARIES


def run_source(conversion: "Conversion", ids: Ints) -> Reference:
    """Never with the checkpoint's own code, and with transformers set to differ as llama.cpp does."""
    if not (importlib.util.find_spec("torch") and importlib.util.find_spec("transformers")):
        raise Unavailable("it needs the torch extra")
    if conversion.has_fp8:
        raise Unavailable("transformers does not run FP8 weights in F32")
    if conversion.model.is_streamed:
        raise Unavailable("transformers does not run weights that are streamed")
    if reference_memory(conversion.model) > available_memory():
        raise Unavailable("the source in F32 does not fit in memory")
    with _quiet_transformers() as (torch, transformers):
        try:
            model = _load(transformers, conversion, torch.float32)
            with torch.no_grad():
                output = model(input_ids=torch.tensor(ids)[None].long(), output_hidden_states=True)
        except Exception as error:  # whatever it cannot load or run
            cause = " ".join(str(error).replace(str(conversion.base.folder), "the source").split())[:120]
            raise Unavailable(f"transformers cannot run it: {cause}") from error
    result = output.logits if "logits" in output else output.last_hidden_state
    if conversion.answers:
        result = _against_no(result[0, -1], *conversion.answers)
    elif conversion.purpose.has_classifier:
        result = _against_no(result[0], result.shape[1] - 1, 0 if result.shape[1] > 1 else None)
    return Reference(
        ids, [x[0].numpy() for x in output.hidden_states[:-1]], result.numpy().reshape(-1, result.shape[-1])
    )


def _against_no(logits: Any, yes: int, no: int | None) -> Any:
    """The two logits that a ranking decoder's head gives."""
    return logits.new_tensor([[logits[yes], 0.0 if no is None else logits[no]]])


def _load(transformers: Any, conversion: "Conversion", dtype: object) -> Any:
    folder = conversion.base.folder
    config = transformers.AutoConfig.from_pretrained(conversion.folders.holding("config.json"), trust_remote_code=False)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)  # a stale label, or the conversion would have stopped
    if any(tensor.type == Type.MXFP4 for tensor in conversion.model.tensors.values()):
        config.quantization_config = {"quant_method": "mxfp4", "dequantize": True}
    for settings in (conversion.corrections, *(difference.settings for difference in conversion.differences)):
        config.get_text_config().update(dict(settings))
    kind = "ForCausalLM" if config is config.get_text_config() else "ForImageTextToText"
    if not (conversion.purpose.generates or conversion.answers):
        kind = "ForSequenceClassification" if is_reranker(conversion.model) else ""
    model, loading = getattr(transformers, f"AutoModel{kind}").from_pretrained(
        folder,
        config=config,
        output_loading_info=True,
        dtype=dtype,
        attn_implementation="eager",
        trust_remote_code=False,
    )
    if missing := sorted(name for name in loading["missing_keys"] if "pooler." not in name):
        raise ValueError(f"it does not find {missing[0]}")
    if conversion.location != conversion.base:
        if (rows := conversion.model.tensors[EMBEDDING].rows) > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(rows, mean_resizing=False)
        model = importlib.import_module("peft").PeftModel.from_pretrained(model, conversion.location.folder)
    ours = next(network_for(conversion.model).all_of(Rope), None)
    if ours and (still := [pair for pair, frequency in enumerate(ours.frequencies) if not frequency]):
        (rope,) = (module for name, module in model.named_modules() if name.endswith("model.rotary_emb"))
        rope.inv_freq[still] = 0
    return model.to(dtype).eval()


@contextmanager
def _quiet_transformers() -> Iterator[tuple[Any, Any]]:
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    logs = transformers.utils.logging
    threads = torch.get_num_threads()
    verbosity = logs.get_verbosity()
    bars = logs.is_progress_bar_enabled()
    torch.set_num_threads(thread_count())
    logs.set_verbosity(logs.CRITICAL)
    logs.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield torch, transformers
    finally:
        torch.set_num_threads(threads)
        logs.set_verbosity(verbosity)
        if bars:
            logs.enable_progress_bar()


def run_gguf(model: Model, ids: Ints) -> Reference:
    """In F32, on our runtime."""
    model = with_types(model, dict.fromkeys(model.tensors, Type.F32), {})
    network = network_for(model, len(ids))
    batch = network.embed(HOST_BACKEND.get(), ids[None])
    streams = []
    for layer in network.layers:
        streams.append(batch.x.copy())
        run_layer(layer, [batch], lambda amount: None)
    result = network.head.states(batch)
    if network.head.output:
        result = Output(network.head, is_held=False)(result)
    elif is_reranker(model):
        result = label_logits(model, pool(model, result)[None])
    return Reference(ids, streams, result)


def check_logits(model: Model, reference: Reference) -> Check:
    ours = run_gguf(model, reference.ids)
    count = len(reference.streams)
    if len(ours.streams) != count:
        return Check("logits", "failed", f"it has {len(ours.streams)} layers, and its source {count}")
    places = ["the embedding", *(f"layer {i}" for i in range(count - 1)), f"layer {count - 1} or the output"]
    errors = list(map(_error, [*ours.streams, ours.result], [*reference.streams, reference.result]))
    for place, error in zip(places, errors, strict=True):
        if not error <= TOLERANCE:
            return Check(
                "logits", "failed", f"the first to differ from the source is {place}, by {error:.2g} of its size"
            )
    return Check("logits", "passed", f"every layer is within {max(errors):.1g} of the source's")


def _error(ours: Floats, theirs: Floats) -> float:
    if ours.shape != theirs.shape:
        return np.inf
    # Logits may share a large offset, which would hide an error. A reranker's few scores have no spread.
    size = theirs.std(axis=1) if len(theirs) > 1 else np.maximum(np.abs(theirs).max(axis=1), 1)
    return float(np.percentile(np.sqrt(((ours - theirs) ** 2).mean(axis=1)) / np.maximum(size, 1e-30), 75))
