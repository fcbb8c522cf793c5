"""Roughly what running a model takes, judged from its shapes."""

from dataclasses import dataclass

from ggufsmith.core.model import Model
from ggufsmith.quant.roles import layer_of, output_name
from ggufsmith.runtime.architecture import read_hyperparameters

STUDY_TOKENS = 8192  # in one backward pass
_PROGRAM = 250_000_000  # bytes, of Python, its libraries and a vocabulary


@dataclass(frozen=True)
class Costs:
    layers: int
    width: int
    widest_input: int  # of any matrix
    layer_weights: int  # in the largest layer
    head_weights: int
    active_weights: int  # that one token meets in all the layers
    active_squares: int  # the sum of those matrices' squared input widths
    cubes: int  # the sum of every matrix's cubed input width

    @staticmethod
    def of(model: Model) -> "Costs":
        hp = read_hyperparameters(model)
        matrices = {name: t for name, t in model.tensors.items() if layer_of(name) >= 0 and t.rows > 1}
        layers, active = dict[int, int](), dict[str, int]()
        for name, tensor in matrices.items():
            layers[layer_of(name)] = layers.get(layer_of(name), 0) + tensor.size
            active[name] = hp.n_expert_used if hp.n_expert and tensor.matrices > 1 else tensor.matrices
        head = model.tensors.get(output_name(model))
        return Costs(
            hp.n_layer,
            hp.n_embd,
            max((tensor.columns for tensor in matrices.values()), default=0),
            max(layers.values(), default=0),
            head.size if head else 0,
            sum(active[name] * t.size // t.matrices for name, t in matrices.items()),
            sum(active[name] * t.columns**2 for name, t in matrices.items()),
            sum(t.matrices * t.columns**3 for t in matrices.values()),
        )

    def activations(self, tokens: int) -> int:
        """Bytes, of a text halted in the middle of a layer."""
        return 4 * tokens * (2 * self.widest_input + 6 * self.width)

    def pass_memory(self, tokens: int, models: int) -> int:
        """Bytes, to calibrate or to compare models."""
        weights = 2 * max(self.layer_weights, models * self.head_weights)
        return _PROGRAM + weights + 2 * (models + 4) * tokens * self.width

    def tuning_memory(self, at_once: int) -> int:
        """Bytes, apart from activations, with this many matrices being fitted side by side."""
        fitting = 4 * self.widest_input * (6 * self.widest_input + 8 * self.width)
        return _PROGRAM + 3 * self.layer_weights + 2 * self.head_weights + at_once * fitting
