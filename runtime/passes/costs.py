"""Roughly what running a model takes, summed over its modules."""

from dataclasses import dataclass

from ggufsmith.core.model import Model
from ggufsmith.quant.planning.speed import Times
from ggufsmith.runtime.architectures import network_for
from ggufsmith.runtime.modules.attention import Attention
from ggufsmith.runtime.modules.linear import Linear
from ggufsmith.runtime.modules.module import Footprint
from ggufsmith.runtime.passes.weights import HELD_WEIGHTS

FISHER_TOKENS = 8192  # in one backward pass
FISHER_PASSES = 2  # at most
_PROGRAM = 250_000_000  # bytes, of Python, its libraries and a vocabulary
_PEER_BATCH = 512  # positions that llama.cpp keeps beyond a window
_PEER_PADDING = 256  # its cache is a multiple of this


@dataclass(frozen=True)
class Costs:
    layers: int
    width: int
    side_width: int  # of the values that cross layers beside the residual stream
    widest_input: int  # of any matrix
    widest_outputs: int  # of any module's matrices together, which a halted layer may hold
    layer_weights: int  # that are held at once
    head_weights: int
    all_weights: int  # in the layers
    active_weights: int  # of those, that one token meets
    predictor_weights: int  # and in the predictors, which only calibration runs
    active_squares: int  # the sum of all those matrices' squared input widths
    cubes: int  # the sum of every matrix's cubed input width

    @staticmethod
    def of(model: Model) -> "Costs":
        network = network_for(model)
        predictors = [predictor.layer for predictor in network.predictors]
        layers = [list(layer.all_of(Linear)) for layer in (*network.layers, *predictors)]
        linears = [linear for layer in layers for linear in layer]
        active = [sum(linear.active_weights for linear in layer) for layer in layers]
        lent = sum(module.footprint.cached for module in network.all_of(Attention) if module.sharing == "lends")
        return Costs(
            layers=len(network.layers),
            width=network.width,
            side_width=lent
            + sum(lookup.table.weight.columns for lookup in network.lookups)
            + len(predictors) * network.width,
            widest_input=max(linear.weight.columns for linear in linears),
            widest_outputs=max(linear.weight.rows for linear in linears if linear.stacked_by != "expert"),
            layer_weights=min(HELD_WEIGHTS, max(sum(linear.weight.size for linear in layer) for layer in layers)),
            head_weights=network.head.output.weight.size if network.head.output else 0,
            all_weights=sum(linear.weight.size for layer in layers[: len(network.layers)] for linear in layer),
            active_weights=sum(active[: len(network.layers)]),
            predictor_weights=sum(active[len(network.layers) :]),
            active_squares=sum(linear.active * linear.weight.columns**2 for linear in linears),
            cubes=sum(linear.weight.matrices * linear.weight.columns**3 for linear in linears),
        )

    def activations(self, tokens: int) -> int:
        """Bytes, of a text halted in the middle of a layer."""
        return 4 * tokens * (2 * max(self.widest_input, self.widest_outputs // 2) + 6 * self.width + self.side_width)

    def pass_memory(self, tokens: int, models: int) -> int:
        """Bytes, to calibrate or to compare models."""
        weights = 2 * max(self.layer_weights, models * self.head_weights)
        halted = self.activations(tokens) if self.layer_weights == HELD_WEIGHTS else 4 * tokens * self.side_width
        return _PROGRAM + weights + halted + 2 * (models + 4) * tokens * self.width

    def tuning_memory(self, at_once: int) -> int:
        """Bytes, apart from activations, with this many matrices being fitted side by side."""
        fitting = 4 * self.widest_input * (6 * self.widest_input + 8 * self.width)
        return _PROGRAM + 3 * self.layer_weights + 2 * self.head_weights + at_once * fitting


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
