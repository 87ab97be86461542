"""Matches a checkpoint's tensors with an architecture's mapping, before any weight is read."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pyllama.errors import ModelError
from pyllama.modelfile.convert.architectures import OUTSIDE_LAYERS, Architecture, Source, dimensions
from pyllama.modelfile.convert.checkpoint import Floats, Stored, read_tensors
from pyllama.modelfile.convert.config import Config


@dataclass(frozen=True)
class Planned:
    """One tensor of the GGUF file."""

    name: str
    shape: tuple[int, ...]
    pieces: Iterable[Floats]  # whole rows, in order; read from disk as they are asked for


def plan_tensors(folder: Path, architecture: Architecture, config: Config) -> list[Planned]:
    """Every tensor to write. One that is missing, misshapen or left over raises ModelError."""
    planner = _Planner(folder, config)
    plan = []
    if config.rope.kind == "llama3":
        factors = config.llama3_rope_factors()
        plan.append(Planned("rope_freqs.weight", factors.shape, [factors]))
    for name, source in OUTSIDE_LAYERS.items():
        tied = name == "output" and config.tie_word_embeddings and f"{source.name}.weight" not in planner.stored
        if not tied:
            plan += planner.weight_and_bias(name, "", source)
    for layer in range(config.num_hidden_layers):
        for name, source in architecture.sources(layer, config).items():
            plan += planner.weight_and_bias(f"blk.{layer}.{name}", f"model.layers.{layer}.", source)
    planner.check_all_used()
    return plan


class _Planner:
    def __init__(self, folder: Path, config: Config) -> None:
        self.folder = folder
        self.config = config
        self.sizes = dimensions(config)
        self.stored = read_tensors(folder)
        # Older checkpoints saved RoPE's frequencies, which follow from the configuration.
        self.unused = {name for name in self.stored if not name.endswith(".rotary_emb.inv_freq")}

    def weight_and_bias(self, name: str, prefix: str, source: Source) -> Iterator[Planned]:
        shape, stored_shape = self.shape(source.shape), self.shape(source.stored_shape or source.shape)
        experts = range(self.sizes["E"] if "{expert}" in source.name else 1)
        suffix = "" if source.bare else ".weight"
        parts = [self.take(prefix + source.name.format(expert=e) + suffix, stored_shape) for e in experts]
        yield Planned(name + suffix, shape, (piece for part in parts for piece in source.read(part, self.config)))
        bias = f"{prefix}{source.name}.bias"
        if len(shape) == 2 and bias in self.stored:
            yield Planned(f"{name}.bias", shape[:1], source.read(self.take(bias, shape[:1]), self.config))

    def shape(self, letters: str) -> tuple[int, ...]:
        return tuple(self.sizes[letter] for letter in letters.split())

    def take(self, name: str, shape: tuple[int, ...]) -> Stored:
        tensor = self.stored.get(name)
        if tensor is None:
            raise ModelError(f"{self.folder} lacks the tensor {name!r}; download the whole checkpoint")
        if tensor.shape != shape:
            raise ModelError(
                f"{tensor.path} gives {name!r} the shape {tensor.shape}, but config.json implies {shape}; "
                "use the config.json that came with these weights"
            )
        self.unused.discard(name)
        return tensor

    def check_all_used(self) -> None:
        if self.unused:
            raise ModelError(
                f"{self.folder} has the tensor {min(self.unused)!r}, which is no part of the model that config.json "
                "describes and cannot be converted; use a GGUF file of this model"
            )
