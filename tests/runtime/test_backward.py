import numpy as np
import pytest
import torch

from checkpoints import reference_model
from ggufsmith.core.reader import read_gguf
from ggufsmith.core.threads import use_threads
from ggufsmith.runtime import ops
from ggufsmith.runtime.backward import walk_back


@pytest.mark.parametrize("name", ["llama-biases", "gpt2", "granite", "qwen3", "gemma3"])
def test_gradients_match_torch(checkpoint, converted, tmp_path, monkeypatch, name):
    ids, rows = np.random.default_rng(1).integers(0, 1000, (2, 70)), {}
    ours, log_softmax = [], ops.log_softmax
    monkeypatch.setattr(ops, "log_softmax", lambda logits: ours.append(log_softmax(logits)) or ours[-1])

    def visit(traces):
        rows.update(zip(traces[0].site.names, map(sum, zip(*(t.rows for t in traces), strict=True)), strict=True))

    with use_threads(1):
        at_embedding = walk_back(read_gguf(converted(name)), ids, visit, tmp_path, lambda amount: None)

    model = reference_model(checkpoint(name))
    embedded = model.get_input_embeddings()(torch.tensor(ids)).detach().requires_grad_()
    outputs, module = [], "transformer.h.0.mlp.c_fc" if name == "gpt2" else "model.layers.0.mlp.up_proj"
    model.get_submodule(module).register_forward_hook(lambda module, inputs, output: outputs.append(output))
    log_probs = model(inputs_embeds=embedded.clone()).logits.flatten(0, 1).log_softmax(-1)
    draws = torch.tensor(np.random.default_rng(0).random((ids.size, 1)))
    drawn = torch.searchsorted(torch.tensor(np.exp(np.concatenate(ours[:2]))).double().cumsum(-1), draws)  # as we drew
    (at_up,) = torch.autograd.grad(log_probs.gather(1, drawn).sum(), outputs, retain_graph=True)
    assert np.median(np.abs(rows["blk.0.ffn_up.weight"] / at_up.square().sum((0, 1)).numpy() - 1)) < 0.005
    if name not in ("granite", "gemma3"):  # which scale the embedding
        (expected,) = torch.autograd.grad(log_probs.gather(1, drawn).sum(), embedded)
        assert at_embedding == pytest.approx(expected.square().sum().item(), 0.01)
