"""The tuned and best efforts, size limits and recipes."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import ggufsmith
from checkpoints import edit_weights
from ggufsmith.core.model import Tensor, Type
from ggufsmith.core.reader import read_gguf
from ggufsmith.data import CALIBRATION_TEXT
from ggufsmith.quant.planning.roles import is_quantizable
from ggufsmith.quant.planning.speed import Times, times_of
from ggufsmith.quant.rounding.imatrix_files import read_imatrix
from ggufsmith.quant.tensors import floats_of

CALIBRATION = {"text_file": CALIBRATION_TEXT, "chunks": 64, "context": 64}
QUICK = CALIBRATION | {"chunks": 8}


def divergence(file, base):
    return ggufsmith.evaluate(file.path, base=base, chunks=32, context=64).kld


def types_of(file):
    return {name: tensor.type for name, tensor in read_gguf(file.path).tensors.items()}


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("llama", "Q2_K"),
        ("gpt2", "Q4_K_M"),
        ("granitemoe", "IQ4_XS"),
        ("llama-biases", "Q4_0"),
        ("glm4", "Q4_0"),
        ("rwkv6", "Q4_0"),
    ],
)
def test_each_effort_loses_less_on_held_out_text(converted, tmp_path, name, preset):
    fast, tuned, best = (
        ggufsmith.quantize(converted(name), preset, tmp_path / effort, effort=effort, **CALIBRATION)
        for effort in ("fast", "tuned", "best")
    )
    assert divergence(tuned, converted(name)) < 0.85 * divergence(fast, converted(name))
    assert divergence(best, converted(name)) < divergence(tuned, converted(name))
    assert (types_of(tuned), tuned.reallocated) == (types_of(fast), False)
    assert best.path.stat().st_size == best.bytes <= fast.bytes
    keys = read_gguf(best.path).metadata
    assert keys["ggufsmith.reallocated"] is best.reallocated is True
    assert keys["general.file_type"] == read_gguf(fast.path).metadata["general.file_type"]


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_an_imatrix_of_8_bit_products_guides_as_well_as_a_fine_one(converted, tmp_path, request, name):
    def collected(label):
        path = ggufsmith.imatrix(converted(name), tmp_path / label, **CALIBRATION).path
        file = ggufsmith.quantize(converted(name), "Q3_K_M", tmp_path / f"{label}.gguf", imatrix=path)
        return np.concatenate([e.sums[0] for e in read_imatrix(path).entries.values()]), divergence(
            file, converted(name)
        )

    rough, rough_loss = collected("rough")
    request.getfixturevalue("fine_products")
    fine, fine_loss = collected("fine")
    assert 0 < np.abs(rough / fine - 1).mean() < 0.03
    assert rough_loss == pytest.approx(fine_loss, 0.1)  # which other roundings of a tiny model can cause


def test_presets_tuned_together_equal_those_tuned_alone(converted, tmp_path):
    report = ggufsmith.release(converted("gpt2"), "Q3_K_M,Q5_0", tmp_path, eval_chunks=1, threads=3, **QUICK)
    alone = ggufsmith.quantize(converted("gpt2"), "Q5_0", tmp_path / "alone", effort="tuned", threads=1, **QUICK)
    assert (tmp_path / report.files[1].file).read_bytes() == alone.path.read_bytes()


def test_best_gives_the_same_bytes_on_any_number_of_threads(converted, tmp_path, monkeypatch):
    monkeypatch.setattr("ggufsmith.tuning.sensitivity.FISHER_TOKENS", 1500)
    one, three = (
        ggufsmith.quantize(converted("granitemoe"), "Q4_0", tmp_path / str(n), effort="best", threads=n, **CALIBRATION)
        for n in (1, 3)
    )
    assert one.path.read_bytes() == three.path.read_bytes()


def test_best_hides_errors_where_the_next_matrix_does_not_look(copy_of, tmp_path):
    def narrow(weights):
        for name in [name for name in weights if "o_proj" in name]:
            left, sizes, right = torch.linalg.svd(weights[name].float())
            weights[name] = (left[:, :8] * sizes[:8] @ right[:8]).to(weights[name].dtype)

    edit_weights(folder := copy_of("llama"), narrow)
    tuned, best = (
        ggufsmith.quantize(folder, "F32", tmp_path / effort, effort=effort, tensor_type="attn_v=q2_k", **CALIBRATION)
        for effort in ("tuned", "best")
    )
    assert types_of(best) == types_of(tuned)
    assert divergence(best, folder) < 0.8 * divergence(tuned, folder)


@pytest.mark.parametrize("effort", ["tuned", "best"])
def test_a_text_so_short_that_experts_see_nothing(converted, tmp_path, effort):
    base, tiny = converted("granitemoe"), QUICK | {"chunks": 1, "context": 4}
    fast = ggufsmith.quantize(base, "Q4_K_M", tmp_path / "fast", **tiny)
    other = ggufsmith.quantize(base, "Q4_K_M", tmp_path / "other", effort=effort, **tiny)
    assert divergence(other, base) < 1.1 * divergence(fast, base)


@pytest.mark.parametrize("preset", ["Q6_K", "Q8_0"])
def test_huge_features_before_a_tied_head_are_folded_away(copy_of, tmp_path, preset):
    def plant(weights):
        weights["transformer.wte.weight"][:, 7] = 0.1 + 1e-4 * torch.randn(1500)
        weights["transformer.ln_f.bias"][7] = 300

    edit_weights(folder := copy_of("gpt2"), plant)
    fast, tuned = (ggufsmith.quantize(folder, preset, tmp_path / e, effort=e, **QUICK) for e in ("fast", "tuned"))
    assert divergence(tuned, folder) < 0.1 * divergence(fast, folder)
    assert floats_of(read_gguf(tuned.path).tensors["output_norm.bias"])[7] < 10
    assert ggufsmith.verify(tuned.path, folder).passed
    (released,) = ggufsmith.release(folder, preset, tmp_path / "release", eval_chunks=2, **QUICK).files
    assert (tmp_path / "release" / released.file).read_bytes() == tuned.path.read_bytes()


def test_a_q8_0_file_that_needs_no_fold_is_the_same_at_every_effort(converted, tmp_path):
    fast, tuned = (ggufsmith.quantize(converted("gpt2"), "Q8_0", tmp_path / e, effort=e) for e in ("fast", "tuned"))
    assert fast.path.read_bytes() == tuned.path.read_bytes()


@pytest.mark.parametrize("preset", ["Q2_K", "Q4_K_M"])
def test_best_keeps_its_preset_s_speed_unless_it_is_for_gpus(converted, preset):
    def times(**options):
        tensors = ggufsmith.quantize(converted("llama"), preset, dry_run=True, **QUICK, **options).tensors
        met = [t for t in tensors if len(t.shape) > 1 and t.name != "token_embd.weight"]
        weights = [Times(size := math.prod(t.shape), size * (t.name != "output.weight")) for t in met]
        return np.sum([times_of(Type[t.type], own) for t, own in zip(met, weights, strict=True)], axis=0)

    assert (times() / times(effort="best") >= (0.9, 0.8)).all()
    assert (times() / times(effort="best", for_gpu=True) < (0.9, 0.8)).any()


def test_a_release_makes_a_best_file_again_when_it_is_asked_for_gpus(converted, tmp_path):
    def release(**options):
        return ggufsmith.release(converted("llama"), "Q4_K_M", tmp_path, eval_chunks=2, **QUICK, **options).files[0]

    quick = release(effort="best")
    free = release(effort="best", for_gpu=True)
    assert quick.tensor_types != free.tensor_types
    assert "best, for GPUs" in (tmp_path / "README.md").read_text("utf-8")
    assert release(effort="tuned").sha256 == free.sha256


@pytest.mark.parametrize("limit", [{"size": "900kB"}, {"size": 1_300_000}, {"bpw": 3.8}], ids=str)
def test_a_limit_is_kept_and_used_up(llama_cpp, converted, text, tmp_path, limit):
    file = ggufsmith.quantize(converted("llama"), output=tmp_path / "file.gguf", for_gpu=True, **limit, **QUICK)
    model = read_gguf(file.path)
    if "bpw" in limit:
        spare = (limit["bpw"] - file.bits_per_weight) * model.parameters / 8
    else:
        spare = int(str(limit["size"]).replace("kB", "000")) - file.path.stat().st_size
    assert spare >= 0
    for name, tensor in model.tensors.items():
        ladder = [Type.Q2_K, Type.Q3_K, Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.Q8_0, Type.F16]
        extras = [replace(tensor, type=type).nbytes - tensor.nbytes for type in ladder]
        # A type that is under half a bit larger may be no better.
        assert not is_quantizable(name, tensor) or min(extra for extra in extras if extra >= tensor.size / 16) > spare
    assert "PPL" in llama_cpp("perplexity", "-m", file.path, "-f", text, "-c", 64, "--chunks", 2, ending="PPL")


def test_a_limit_below_the_smallest_file_states_that_size(converted, tmp_path):
    with pytest.raises(ggufsmith.InputError, match="smallest possible file") as refusal:
        ggufsmith.quantize(converted("llama"), output=tmp_path / "file", size="1 KiB", effort="fast", **QUICK)
    smallest = int(re.search(r"is (\d+) bytes", str(refusal.value))[1])
    file = ggufsmith.quantize(converted("llama"), output=tmp_path / "file", size=smallest, effort="fast", **QUICK)
    assert (file.path.stat().st_size, file.preset, set(file.tensor_types)) == (smallest, "IQ1_S", {"IQ1_S", "F32"})


def test_a_dry_run_s_recipe_gives_the_same_types_again(converted, tmp_path):
    recipe = tmp_path / "recipe.txt"
    plan = ggufsmith.quantize(converted("granitemoe"), bpw=4.1, dry_run=True, save_recipe=recipe, **QUICK)
    assert list(tmp_path.iterdir()) == [recipe]
    assert "| blk.1.ffn_down_exps.weight " in str(plan)
    recipe.write_text("# mine\n" + recipe.read_text().upper(), "utf-8-sig", newline="\r\n")
    file = ggufsmith.quantize(converted("granitemoe"), output=tmp_path / "file", recipe=recipe)
    assert (file.tensors, file.preset) == (plan.tensors, plan.preset)


def test_a_partial_recipe_needs_a_preset_and_a_foreign_one_is_refused(converted, tmp_path):
    (recipe := tmp_path / "recipe.txt").write_text("attn_v=q8_0\n")
    file = ggufsmith.quantize(converted("llama"), "Q4_1", dry_run=True, recipe=recipe)
    assert [t.name for t in file.tensors if t.type == "Q8_0"] == ["blk.0.attn_v.weight", "blk.1.attn_v.weight"]
    with pytest.raises(ggufsmith.InputError, match="gives no type to token_embd"):
        ggufsmith.quantize(converted("llama"), dry_run=True, recipe=recipe)
    with pytest.raises(ggufsmith.InputError, match=r"recipe\.txt, line 1: matches no tensor"):
        ggufsmith.quantize(converted("gpt2"), "Q4_1", dry_run=True, recipe=recipe)


def small_block(weights):
    for name in ("mlp.down_proj", "self_attn.o_proj"):
        weights[f"model.layers.1.{name}.weight"] *= 0.01


def small_expert(weights):
    weights["model.layers.1.block_sparse_moe.output_linear.weight"][2] *= 0.01


def untrained_rows(scale, first=700):
    def edit(weights):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            weights[name][first:] *= scale

    return edit


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("llama", small_block),
        ("granitemoe", small_expert),
        ("llama", untrained_rows(0)),
        ("llama", untrained_rows(0, first=300)),
        ("llama", untrained_rows(1e-20)),
    ],
    ids=["small block", "small expert", "zero rows", "mostly zero rows", "nearly zero rows"],
)
def test_degenerate_weights_are_tuned_and_pass(copy_of, tmp_path, without_torch, name, edit):
    edit_weights(folder := copy_of(name), edit)
    options = CALIBRATION | {"eval_chunks": 32, "max_kld": 1}
    fast, tuned, best = (
        ggufsmith.release(folder, "Q4_K_M", tmp_path / effort, effort=effort, **options).files[0]
        for effort in ("fast", "tuned", "best")
    )
    assert (fast.passed, tuned.passed, best.passed, best.reallocated) == (True,) * 4
    assert max(tuned.quality.kld, best.quality.kld) < fast.quality.kld


@pytest.mark.parametrize("effort", ["tuned", "best"])
def test_tuning_that_gains_nothing_on_held_out_tokens_gives_way_to_fast(
    converted, tmp_path, monkeypatch, fine_products, effort
):
    def upside_down(tensor, *_):
        return Tensor.from_bytes(tensor.shape, tensor.type, tensor.read_all()[::-1].copy())

    monkeypatch.setattr("ggufsmith.tuning.fitting.within_tolerance", upside_down)
    fast, other = (
        ggufsmith.quantize(converted("llama"), "Q4_0", tmp_path / e, effort=e, **QUICK) for e in ("fast", effort)
    )
    assert (other.effort, other.reallocated, other.path.read_bytes()) == ("fast", False, fast.path.read_bytes())
