import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import rwkv6
from checkpoints import DECODERS, reference_model
from ggufsmith.core.reader import read_gguf
from ggufsmith.core.threads import use_threads
from ggufsmith.quant.tensors import floats_of
from ggufsmith.runtime.architectures import network_for
from ggufsmith.runtime.backends.cpu import matrix
from ggufsmith.runtime.backends.operations import Precision
from ggufsmith.runtime.modules.linear import Linear
from ggufsmith.runtime.passes import gradients, weights

IDS = np.random.default_rng(1).integers(3, 1000, (2, 70))


def walked(model, scratch, monkeypatch):
    """The tokens that were drawn, the gradient at each weight, and the squared gradient at each table."""
    tokens = []
    at_weights = {}
    drawn = gradients.drawn
    monkeypatch.setattr(gradients, "drawn", lambda *given: tokens.append(drawn(*given)) or tokens[-1])

    def visit(traces):
        for trace in traces:
            for linear, g in zip(trace.site.linears, trace.gradients, strict=False):
                total = at_weights.setdefault(linear.name, np.zeros(linear.weight.shape))
                total.reshape(-1, *total.shape[-2:])[trace.site.index] += g.T @ trace.site.inputs

    with use_threads(1):
        at_tables = gradients.walk_back(model, IDS, visit, scratch, lambda amount: None)
    return torch.tensor(tokens[: IDS.size]), at_weights, at_tables


def autograd(folder, tokens):
    """Each parameter and its gradient."""
    if folder.name == "rwkv6":
        parameters = {name: w.requires_grad_() for name, w in load_file(folder / "model.safetensors").items()}
        logits = torch.cat([rwkv6.logits(parameters, ids) for ids in torch.tensor(IDS)])
    else:
        parameters = dict((model := reference_model(folder)).named_parameters())
        logits = model(input_ids=torch.tensor(IDS), use_cache=False).logits.flatten(0, 1)
    torch.nn.functional.cross_entropy(logits, tokens, reduction="sum").backward()
    return [(p.detach().numpy(), p.grad.numpy()) for p in parameters.values() if p.grad is not None and p.ndim > 1]


@pytest.mark.parametrize("name", [name for name in DECODERS if name != "glm-4-9b"])  # which is slow, being wide
def test_gradients_match_autograd(checkpoint, converted, tmp_path, monkeypatch, name):
    """Wherever the file holds a matrix as the source does. Products are in F32, lest a near tie route otherwise."""
    scheme_for = matrix.scheme_for
    monkeypatch.setattr(matrix, "scheme_for", lambda type, columns, _: scheme_for(type, columns, Precision.EXACT))
    model = read_gguf(converted(name))
    tokens, ours, _ = walked(model, tmp_path, monkeypatch)
    theirs = autograd(checkpoint(name), tokens)
    theirs += [(value.mT, gradient.mT) for value, gradient in theirs]
    layers = network_for(model).layers
    compared = []
    for linear in (linear for layer in layers for linear in layer.all_of(Linear)):
        weight = floats_of(linear.weight)
        for expected in (gradient for value, gradient in theirs if np.array_equal(value, weight)):
            np.testing.assert_allclose(ours[linear.name], expected, 0.01, 1e-3 * expected.std(), err_msg=linear.name)
            compared.append(linear)
    assert all(set(layer.all_of(Linear)) & set(compared) for layer in layers)
    assert {linear for layer in layers for linear in layer.all_of(Linear) if linear.role == "router"} <= set(compared)


def test_the_gradient_at_the_embedding(checkpoint, converted, tmp_path, monkeypatch):
    tokens, _, at_tables = walked(read_gguf(converted("granite")), tmp_path, monkeypatch)
    model = reference_model(checkpoint("granite"))
    embedded = model.get_input_embeddings()(torch.tensor(IDS)).detach().requires_grad_()
    logits = model(inputs_embeds=embedded.clone()).logits.flatten(0, 1)
    torch.nn.functional.cross_entropy(logits, tokens, reduction="sum").backward()
    assert at_tables == {"token_embd.weight": pytest.approx(embedded.grad.square().sum().item(), 0.01)}


def test_a_layer_that_is_loaded_in_parts_has_the_same_gradients(converted, tmp_path, monkeypatch):
    model = read_gguf(converted("deepseek-v3"))
    whole = walked(model, tmp_path, monkeypatch)[1]
    monkeypatch.setattr(weights, "HELD_WEIGHTS", 5000)
    np.testing.assert_equal(walked(model, tmp_path, monkeypatch)[1], whole)
