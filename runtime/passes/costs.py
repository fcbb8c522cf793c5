"""Roughly what running a model takes, summed over its modules."""

from dataclasses import dataclass
from itertools import groupby

from ggufsmith.core.model import Model
from ggufsmith.core.threads import thread_count
from ggufsmith.quant.planning.speed import Times
from ggufsmith.runtime.architectures import network_for
from ggufsmith.runtime.backends.choice import BACKEND
from ggufsmith.runtime.backends.cpu.matrix import TOKEN_BLOCK
from ggufsmith.runtime.modules.attention import Attention
from ggufsmith.runtime.modules.linear import Linear
from ggufsmith.runtime.modules.module import Footprint
from ggufsmith.runtime.modules.moe import MoE
from ggufsmith.runtime.passes.layers import batch_tokens, sparsity
from ggufsmith.runtime.passes.logits import HELD_LOGITS
from ggufsmith.runtime.passes.weights import HELD_WEIGHTS, held_weights

FITTED_WEIGHTS = 3 << 25  # that are tuned at once. A larger matrix goes in pieces.
FISHER_TOKENS = 8192  # in one backward pass
FISHER_PASSES = 2  # at most
_PROGRAM = 250_000_000  # bytes, of Python, its libraries and a vocabulary
_PEER_BATCH = 512  # positions that llama.cpp keeps beyond a window
_PEER_PADDING = 256  # its cache is a multiple of this


@dataclass(frozen=True)
class Costs:
    layers: int
    width: int
    vocabulary: int
    sparsity: int
    side_width: int  # of the values that cross layers beside the residual stream
    cached: int  # numbers that generation keeps for each position
    widest_input: int  # of any matrix
    widest_layer: int  # numbers that go into a layer's matrices and come out, for one token
    largest_matrix: int
    layer_weights: int  # that are held at once
    head_weights: int
    all_weights: int  # in the layers and the predictors
    active_weights: int  # of those, that one token meets
    activations_met: int  # as `widest_layer`, in all the layers
    steps_for_each_token: float  # products that are asked for, over the tokens in their batch
    imatrix_bytes: int
    fisher_bytes: int
    # Sums over the inputs of matrices. `shared` are those of wide matrices that end a feed-forward branch.
    active_squares: int  # of the widths that a token meets
    shared_squares: int
    cubes: int  # of every width
    shared_cubes: int
    crosses: int  # multiply-adds for a token, to find a correction
    solves: int  # multiply-adds to make the corrections
    updates: int  # and in GPTQ's updates
    sampled_columns: int  # of the matrices whose losses are measured
    sampled_share: float  # of the experts

    @staticmethod
    def of(model: Model) -> "Costs":
        network = network_for(model)
        predictors = [predictor.layer for predictor in network.predictors]
        layers = [list(layer.all_of(Linear)) for layer in (*network.layers, *predictors)]
        linears = [linear for layer in layers for linear in layer]
        inputs = [linear for layer in layers for linear in _one_for_each_input(layer)]
        shared = [linear for linear in inputs if linear.role == "down" and linear.is_wide]
        met = [sum(own.active * sum(own.weight.shape[-2:]) for own in layer) for layer in layers]
        lent = sum(module.footprint.cached for module in network.all_of(Attention) if module.sharing == "lends")
        looked_up = sum(lookup.table.weight.columns for lookup in network.lookups)
        experts = max((moe.count for moe in network.all_of(MoE)), default=1)
        held = held_weights(BACKEND.get())
        return Costs(
            layers=len(network.layers),
            width=network.width,
            vocabulary=network.n_vocab,
            sparsity=sparsity(network),
            side_width=lent + looked_up + len(predictors) * network.width,
            cached=sum(footprint.cached + footprint.repeated for footprint in network.footprints),
            widest_input=max(linear.weight.columns for linear in linears),
            widest_layer=max(met),
            largest_matrix=max(linear.weight.size // linear.weight.matrices for linear in linears),
            layer_weights=min(held, max(sum(linear.weight.size for linear in layer) for layer in layers)),
            head_weights=network.head.output.weight.size if network.head.output else 0,
            all_weights=sum(linear.weight.size for linear in linears),
            active_weights=sum(linear.active_weights for linear in linears),
            activations_met=sum(met),
            steps_for_each_token=sum(linear.weight.matrices for linear in linears) / batch_tokens(network),
            imatrix_bytes=4 * sum(linear.weight.matrices * linear.weight.columns for linear in linears),
            fisher_bytes=4 * 512 * sum(own.weight.shape[-2] for own in linears if own.role in ("mixer", "down")),
            active_squares=sum(linear.active * linear.weight.columns**2 for linear in inputs),
            shared_squares=sum(linear.active * linear.weight.columns**2 for linear in shared),
            cubes=sum(linear.weight.matrices * linear.weight.columns**3 for linear in inputs),
            shared_cubes=sum(linear.weight.matrices * linear.weight.columns**3 for linear in shared),
            crosses=sum(own.active * own.weight.columns * _error_width(own) * (1 + own.is_wide) for own in inputs),
            solves=sum(own.weight.size * own.weight.columns for own in linears if own.role != "down")
            + sum(3 * own.weight.matrices * _error_width(own) * own.weight.columns**2 // 2 for own in inputs),
            updates=sum(linear.weight.size * linear.weight.columns // 2 for linear in linears),
            sampled_columns=sum(min(linear.weight.matrices, 4) * linear.weight.columns for linear in linears),
            sampled_share=min(1, 4 / experts),
        )

    def lockstep_activations(self, tokens: int, followers: int) -> int:
        """Bytes. Of a dense layer, only the source and one follower hold wide inputs at once."""
        streams = 1 + followers
        if self.sparsity > 1:
            numbers = streams * (4 * self.width + self.widest_input) + 3 * self.width
        else:
            numbers = 2 * self.widest_input + (3 + 2 * streams) * self.width
        return 4 * tokens * (numbers + streams * self.side_width)

    def tuning_memory(self, threads: int) -> int:
        """Bytes, apart from activations. Experts are fitted side by side."""
        fitting = 12 * self.widest_input**2 + 24 * min(self.largest_matrix, FITTED_WEIGHTS) + 12_000 * self.widest_input
        return _PROGRAM + min(threads, self.sparsity) * fitting

    def pass_memory(self, tokens: int, models: int) -> int:
        """Bytes, to calibrate or to compare models."""
        heads = min((1 + models) * self.head_weights, 2 * held_weights(BACKEND.get()))
        logits = 2 * 4 * min(HELD_LOGITS, TOKEN_BLOCK * thread_count() * self.vocabulary)
        running = 2 * self.layer_weights + 2 * min(tokens, 512 * thread_count()) * self.widest_layer
        return _PROGRAM + max(running, heads + logits) + tokens * (2 * (models + 4) * self.width + 4 * self.side_width)

    def generation_memory(self, tokens: int) -> int:
        """Bytes, to write so many tokens side by side with every weight held."""
        return _PROGRAM + bool(tokens) * (self.all_weights + 2 * self.head_weights) + 5 * tokens * self.cached

    def gradient_memory(self, tokens: int) -> int:
        """Bytes, of one backward pass."""
        weights = max(2 * self.layer_weights, 4 * min(self.head_weights, HELD_WEIGHTS // 2))
        return self.tuning_memory(1) + bool(tokens) * weights + self.gradient_activations(tokens)

    def gradient_activations(self, tokens: int) -> int:
        return 5 * tokens * self.widest_layer


def _one_for_each_input(layer: list[Linear]) -> list[Linear]:
    """Matrices that follow one another with the same role and width are taken to share an input."""
    runs = groupby(layer, lambda linear: (linear.role, linear.weight.columns, linear.stacked_by))
    found = []
    for _, run in runs:
        first, *others = run
        found += [first, others[-1]] if others and first.role == "mixer" else [first]
    return found


def _error_width(linear: Linear) -> int:
    return linear.weight.shape[-2] if linear.is_wide else linear.weight.columns


def weights_met(model: Model) -> dict[str, Times]:
    """How many of each tensor's weights multiply a token. Of a prompt, only the last token needs logits."""
    network = network_for(model)
    met = dict.fromkeys(model.tensors, Times(0, 0))
    for linear in (linear for layer in network.layers for linear in layer.all_of(Linear)):
        met[linear.name] = Times(linear.active_weights, linear.active_weights)
    if output := network.head.output:
        met[output.name] = Times(output.weight.size, 0)
    return met


@dataclass(frozen=True)
class PeerCache:
    """What llama.cpp keeps for one sequence: keys and values in F16, and recurrent states in F32."""

    bytes_per_token: int  # in the layers that see the whole context
    fixed_bytes: int  # in the others

    @staticmethod
    def of(footprints: list[Footprint], context: int) -> "PeerCache":
        """A window that does not end within `context` counts as none."""
        per_token = 0
        fixed = 0
        for footprint in footprints:
            positions = footprint.window + _PEER_BATCH
            positions += -positions % _PEER_PADDING
            fixed += 4 * footprint.state
            if footprint.window and positions < context:
                fixed += 2 * footprint.cached * positions
            else:
                per_token += 2 * footprint.cached
        return PeerCache(per_token, fixed)
