"""A table of faults, each planted in files of three presets and caught without torch."""

import functools
import shutil
from dataclasses import replace

import numpy as np
import pytest
from gguf import TokenType

import ggufsmith
from checkpoints import edit_weights
from ggufsmith.core.model import Tensor
from ggufsmith.core.reader import read_gguf
from ggufsmith.core.writer import write_gguf
from ggufsmith.quant.formats.codec import encode
from ggufsmith.quant.tensors import floats_of
from vocabularies import TEMPLATE, edit_json

pytestmark = pytest.mark.usefixtures("without_torch")

CALIBRATION = {"chunks": 16, "context": 64}
FILES = [("Q8_0", "fast"), ("Q4_K_M", "tuned"), ("IQ2_M", "tuned")]
Q, K, V, OUT = (f"blk.1.attn_{part}.weight" for part in ("q", "k", "v", "output"))
UP, GATE, DOWN, ROUTER = (f"blk.0.ffn_{part}.weight" for part in ("up_exps", "gate_exps", "down_exps", "gate_inp"))
NORM, EMBEDDING, TOKENIZER = "blk.1.ffn_norm.weight", "token_embd.weight", "tokenizer.ggml."


def values(name, change):
    """`change` edits the tensor's values in place, and they are rounded again."""

    def plant(model):
        tensor = model.tensors[name]
        change(floats := floats_of(tensor).copy())
        data = encode(floats.reshape(-1, tensor.columns), tensor.type)
        model.tensors[name] = Tensor.from_bytes(tensor.shape, tensor.type, data)

    return plant


def noisy(x):
    x += x.std() * np.random.default_rng(0).standard_normal(x.shape, np.float32)


def scale(part, factor):
    return lambda x: x[part].__imul__(factor)


def swap(first, second):
    return lambda x: x.__setitem__([first, second], [x[second].copy(), x[first].copy()])


def swapped(first, second):
    return lambda model: model.tensors.update({first: model.tensors[second], second: model.tensors[first]})


def key(name, value):
    name = "granitemoe" + name if name.startswith(".") else name
    return lambda model: model.metadata.pop(name) if value is None else model.metadata.update({name: value})


def entries(name, change):
    def plant(model):
        change(items := model.metadata[TOKENIZER + name].copy())
        model.metadata[TOKENIZER + name] = items

    return plant


def noise_everywhere(model):
    for name in [name for name, tensor in model.tensors.items() if tensor.rows > 1]:
        values(name, noisy)(model)


def unpermuted(x):
    x[:] = x.reshape(-1, 32, 2, 256).swapaxes(1, 2).reshape(x.shape)


FAULTS = {
    "noise as large as every matrix": (noise_everywhere, "weights", EMBEDDING),
    "noise in one matrix": (values(OUT, noisy), "weights", OUT),
    "noise in one expert": (values(DOWN, lambda x: noisy(x[3])), "weights", "in expert 3"),
    "a third of the rows zeroed": (values(V, scale(np.s_[::3], 0)), "weights", V),
    "one row zeroed": (values(Q, scale(np.s_[7:8], 0)), "weights", Q),
    "one row negated": (values(UP, scale(np.s_[4, 9], -1)), "weights", "in expert 4"),
    "one embedding row tripled": (values(EMBEDDING, scale(1400, 3)), "weights", EMBEDDING),
    "two embedding rows swapped": (values(EMBEDDING, swap(1401, 1402)), "weights", EMBEDDING),
    "a matrix halved": (values(K, scale(np.s_[:], 0.5)), "weights", K),
    "a matrix half as large again": (values(K, scale(np.s_[:], 1.6)), "weights", K),
    "half of the columns zeroed": (values(OUT, scale(np.s_[:, :128], 0)), "weights", OUT),
    "a matrix transposed": (values(OUT, lambda x: np.copyto(x, x.T.copy())), "weights", OUT),
    "rope's permutation missed": (values(Q, unpermuted), "weights", Q),
    "two router rows swapped": (values(ROUTER, swap(0, 1)), "weights", ROUTER),
    "two experts swapped": (values(GATE, swap(1, 2)), "weights", "in expert 1"),
    "gate and up swapped": (swapped(UP, GATE), "weights", GATE),
    "two layers' queries swapped": (swapped(Q, Q.replace("1", "0")), "weights", "blk.0.attn_q"),
    "a third of a norm zeroed": (values(NORM, scale(np.s_[::3], 0)), "weights", NORM),
    "one entry of a norm off by 1%": (values(NORM, scale(np.s_[5:6], 1.01)), "weights", NORM),
    "one added to a norm": (values(NORM, lambda x: x.__iadd__(1)), "weights", NORM),
    "the output norm halved": (values("output_norm.weight", scale(np.s_[:], 0.5)), "weights", "output_norm"),
    "NaN in a norm": (
        lambda m: m.tensors.update({NORM: Tensor.from_floats(np.full(256, np.nan))}),
        "finite weights",
        NORM,
    ),
    "a tensor dropped": (lambda model: model.tensors.pop(NORM), "loader", "missing"),
    "rope base": (key(".rope.freq_base", 1.1e4), "keys", "freq_base"),
    "rope scaling added": (key(".rope.scaling.factor", 1.1), "keys", "scaling.factor"),
    "epsilon": (key(".attention.layer_norm_rms_epsilon", 1e-5), "keys", "epsilon"),
    "count of experts used": (key(".expert_used_count", 3), "keys", "expert_used_count"),
    "context length": (key(".context_length", 512), "keys", "context_length"),
    "a multiplier dropped": (key(".residual_scale", None), "keys", "residual_scale"),
    "not causal": (key(".attention.causal", False), "keys", "causal"),
    "a key that we do not read": (key(".expert_weights_scale", 2.0), "keys", "expert_weights_scale"),
    "two rare tokens swapped": (entries("tokens", lambda t: t.insert(1498, t.pop(1499))), "keys", "token 1498"),
    "a word typed as control": (
        entries("token_type", lambda t: t.put(1499, TokenType.CONTROL)),
        "keys",
        "has the type",
    ),
    "a word typed as user-defined": (
        entries("token_type", lambda t: t.put(259, TokenType.USER_DEFINED)),
        "decoding",
        "comes back",
    ),
    "the last merge dropped": (entries("merges", list.pop), "keys", "merges"),
    "pre-tokenizer": (key(TOKENIZER + "pre", "smollm"), "token ids", "differ"),
    "BOS added": (key(TOKENIZER + "add_bos_token", True), "token ids", "differ"),
    "EOS added": (key(TOKENIZER + "add_eos_token", True), "stop tokens", "after every text"),
    "a word as a stop token": (key(TOKENIZER + "eom_token_id", 700), "stop tokens", "ordinary token"),
    "BOS as a stop token": (key(TOKENIZER + "eom_token_id", 1), "stop tokens", "would stop on the tokens [1]"),
    "a stop token dropped": (key(TOKENIZER + "eot_token_id", None), "stop tokens", "not stop on the tokens [2]"),
    "the template dropped": (key("tokenizer.chat_template", None), "chat template", "the file does not"),
    "a space in the template": (key("tokenizer.chat_template", TEMPLATE + " "), "chat template", "renders"),
    "the template's BOS": (key(TOKENIZER + "bos_token_id", 0), "chat template", "renders"),
}


@pytest.fixture(scope="module")
def source(checkpoint, tmp_path_factory):
    folder = shutil.copytree(checkpoint("granitemoe"), tmp_path_factory.mktemp("source") / "model")
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def sound(source):
    @functools.cache
    def made(preset, effort):
        path = source.with_name(f"{preset}-{effort}.gguf")
        return ggufsmith.quantize(source, preset, path, effort=effort, **CALIBRATION).path

    return made


def failures(file, source, **options):
    checks = ggufsmith.verify(file, source, max_kld=10, **options).checks
    return {check.name: check.detail for check in checks if check.status == "failed"}


@pytest.mark.parametrize(("preset", "effort"), FILES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_and_named(source, sound, tmp_path, monkeypatch, fault, preset, effort):
    monkeypatch.setattr("ggufsmith.checks.suite._is_comparable", lambda file, base: fault == "noise in one matrix")
    plant, check, words = FAULTS[fault]
    plant(model := read_gguf(sound(preset, effort)))
    write_gguf(model, tmp_path / "faulty.gguf")
    assert words in failures(tmp_path / "faulty.gguf", source)[check]


@pytest.mark.parametrize("preset", ["Q8_0", "Q4_K_M", "IQ2_M"])
@pytest.mark.parametrize("effort", ["fast", "tuned", "best"])
def test_our_sound_files_pass(programs, source, sound, preset, effort):
    assert failures(sound(preset, effort), source, llama_cpp=programs) == {}


@pytest.mark.parametrize("preset", ["Q8_0", "Q4_K_M", "Q2_K", "IQ2_M"])
def test_llama_quantize_s_files_pass(llama_cpp, source, tmp_path, preset):
    base = ggufsmith.convert(source, tmp_path / "base.gguf", "BF16" if preset == "Q4_K_M" else "F32").path
    imatrix = ggufsmith.imatrix(base, tmp_path / "imatrix.gguf", **CALIBRATION).path
    llama_cpp("quantize", *(["--imatrix", imatrix] if preset != "Q2_K" else []), base, tmp_path / "file.gguf", preset)
    assert failures(tmp_path / "file.gguf", source) == {}


def test_a_base_model_s_file_fails_against_its_fine_tune(source, sound, tmp_path):
    tuned = shutil.copytree(source, tmp_path / "tuned")
    edit_weights(tuned, lambda weights: weights["model.layers.1.self_attn.q_proj.weight"].add_(0.001))
    assert Q in failures(sound("Q8_0", "fast"), tuned)["weights"]


def test_a_file_within_every_row_s_tolerance_still_fails_beside_its_twin(source, sound, tmp_path):
    model, base = read_gguf(sound("Q4_K_M", "tuned")), ggufsmith.convert(source, tmp_path / "base.gguf").path
    rng, tensors = np.random.default_rng(0), dict(model.tensors)
    for name, tensor in read_gguf(base).tensors.items():
        if tensor.rows > 1 and tensor.columns == tensor.shape[-2]:
            moved = floats_of(tensor) + 0.12 * floats_of(tensor).std() * rng.standard_normal(tensor.shape, np.float32)
            tensors[name] = Tensor.from_bytes(
                tensor.shape, tensors[name].type, encode(moved.reshape(-1, 256), tensors[name].type)
            )
    write_gguf(replace(model, tensors=tensors), tmp_path / "worse.gguf")
    found = failures(tmp_path / "worse.gguf", source)
    assert (list(found), "its twin" in found["quality"]) == (["quality"], True)
