"""RWKV-6 from its published equations (Peng et al. 2024, "Eagle and Finch"), since transformers has no class."""

import torch
from torch.nn.functional import group_norm, layer_norm, pad, relu, silu

WIDTH, HEAD, LAYERS, INNER = 128, 64, 3, 448
CONFIG = {
    "model_type": "rwkv6", "architectures": ["Rwkv6ForCausalLM"], "hidden_size": WIDTH, "attention_hidden_size": WIDTH,
    "head_size": HEAD, "head_size_divisor": 8, "intermediate_size": None, "num_hidden_layers": LAYERS,
    "layer_norm_epsilon": 1e-5, "rescale_every": 2, "tie_word_embeddings": False, "bos_token_id": 0, "eos_token_id": 0,
}  # fmt: skip


def random_weights(vocab):
    shapes = {"rwkv.embeddings.weight": (vocab, WIDTH), "head.weight": (vocab, WIDTH)}
    norms = ["rwkv.ln_out", "rwkv.blocks.0.pre_ln"]
    for layer in range(LAYERS):
        time, channel = f"rwkv.blocks.{layer}.attention.", f"rwkv.blocks.{layer}.feed_forward."
        norms += [f"rwkv.blocks.{layer}.ln1", f"rwkv.blocks.{layer}.ln2", time + "ln_x"]
        lerps = [
            *(f"{time}time_maa_{c}" for c in "xwkvrg"),
            *(f"{channel}time_maa_{c}" for c in "kr"),
            time + "time_decay",
        ]
        squares = [*(time + name for name in ("key", "value", "receptance", "gate", "output")), channel + "receptance"]
        shapes |= dict.fromkeys(lerps, (1, 1, WIDTH)) | {name + ".weight": (WIDTH, WIDTH) for name in squares}
        shapes |= {
            time + "time_maa_w1": (WIDTH, 160), time + "time_maa_w2": (5, 32, WIDTH), time + "time_faaaa": (2, HEAD),
            time + "time_decay_w1": (WIDTH, 64), time + "time_decay_w2": (64, WIDTH),
            channel + "key.weight": (INNER, WIDTH), channel + "value.weight": (WIDTH, INNER),
        }  # fmt: skip
    weights = {
        name: torch.randn(shape) * (0.5 if shape[0] < 3 else shape[-1] ** -0.5) for name, shape in shapes.items()
    }
    return weights | {
        f"{n}.{part}": mean + 0.2 * torch.randn(WIDTH) for n in norms for part, mean in (("weight", 1), ("bias", 0))
    }


def logits(weights, ids):
    def norm(x, name):
        return layer_norm(x, (WIDTH,), weights[f"rwkv.{name}.weight"], weights[f"rwkv.{name}.bias"])

    def part(prefix):
        return {
            n.removeprefix(prefix).removesuffix(".weight"): w.squeeze()
            for n, w in weights.items()
            if n.startswith(prefix)
        }

    x = norm(weights["rwkv.embeddings.weight"][ids], "blocks.0.pre_ln")
    for layer in range(LAYERS):
        p, h = part(f"rwkv.blocks.{layer}.attention."), norm(x, f"blocks.{layer}.ln1")
        shift = pad(h, (0, 0, 1, -1)) - h
        low = torch.tanh((h + shift * p["time_maa_x"]) @ p["time_maa_w1"]).chunk(5, -1)
        mixed = {c: h + shift * (p[f"time_maa_{c}"] + low[i] @ p["time_maa_w2"][i]) for i, c in enumerate("wkvrg")}
        r, k, v = ((mixed[name[0]] @ p[name].T).view(len(x), -1, HEAD) for name in ("receptance", "key", "value"))
        decay = torch.exp(
            -torch.exp(p["time_decay"] + torch.tanh(mixed["w"] @ p["time_decay_w1"]) @ p["time_decay_w2"])
        )
        state, out = 0, []
        for t in range(len(x)):
            kv = k[t, :, :, None] * v[t, :, None, :]
            out.append((r[t, :, None, :] @ (state + p["time_faaaa"][..., None] * kv)).flatten())
            state = decay[t].view(-1, HEAD, 1) * state + kv
        y = group_norm(torch.stack(out), WIDTH // HEAD, p["ln_x"], p["ln_x.bias"], 64e-5)
        x = x + (y * silu(mixed["g"] @ p["gate"].T)) @ p["output"].T

        p, h = part(f"rwkv.blocks.{layer}.feed_forward."), norm(x, f"blocks.{layer}.ln2")
        shift = pad(h, (0, 0, 1, -1)) - h
        inner = relu((h + shift * p["time_maa_k"]) @ p["key"].T) ** 2
        x = x + torch.sigmoid((h + shift * p["time_maa_r"]) @ p["receptance"].T) * (inner @ p["value"].T)
    return norm(x, "ln_out") @ weights["head.weight"].T
