"""The parts of the decoder block besides attention, read from a file. An architecture puts them together."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from pyllama.modelfile import ModelFile
from pyllama.models.faults import damaged, unsupported
from pyllama.models.keys import MAX_SCALE, Keys
from pyllama.models.rope import read_scaling
from pyllama.models.spec import Activation, FeedForward, Gating, Layer, Matrix, Mlp, ModelSpec, Router
from pyllama.models.tensors import Tensors

# The native step's limits.
MAX_EXPERTS = 4096
MAX_EXPERTS_USED = 64
MAX_EXPERT_GROUPS = 64

MIN_CLAMP = 1e-6
OAI_CLAMP = 7.0  # that of every model with this activation; no key holds it


@dataclass(frozen=True)
class Mixture:
    """How an architecture routes. The defaults are Mixtral's."""

    gating: Gating = Gating.SOFTMAX
    normalize: bool = True
    scale: float = 1.0
    selection_bias: bool = False
    shared_expert: bool = False
    shared_gate: bool = False

    @classmethod
    def from_keys(cls, keys: Keys, *, shared_expert: bool, default_gating: Gating = Gating.SIGMOID) -> "Mixture":
        """Routing with a selection bias, and with the rest of its options in the file."""
        gating = keys.integer("expert_gating_func", 0, low=0) or default_gating
        if gating not in list(Gating):
            raise keys.wrong("expert_gating_func", gating, " or ".join(str(known.value) for known in Gating))
        return cls(
            gating=Gating(gating),
            normalize=keys.flag("expert_weights_norm", False),
            scale=keys.scale("expert_weights_scale", 1.0),
            selection_bias=True,
            shared_expert=shared_expert,
        )


def read_clamps(keys: Keys, name: str) -> list[float]:
    """For each layer; 0: none."""
    return [limit if limit > MIN_CLAMP else 0.0 for limit in keys.numbers(name, 0.0, low=0, high=MAX_SCALE)]


class SpecBuilder:
    """Reads and checks the keys and tensors that architectures share."""

    def __init__(self, file: ModelFile, architecture: str, *, draft_blocks: bool = False) -> None:
        """With `draft_blocks`, its layers are the blocks after the trunk's."""
        self._path = file.path
        self.architecture = architecture
        self.reads_draft_blocks = draft_blocks
        self.keys = keys = Keys(file, architecture)
        self.tensors = Tensors(file)
        self.layers = range(keys.layers, keys.blocks) if draft_blocks else range(keys.layers)
        if draft_blocks:
            keys.layers = keys.blocks
        elif keys.layers == 0 or (keys.layers < keys.blocks and not self.tensors.has_block(0)):
            cause = "it holds only the draft blocks of a model, which cannot be served alone but may be given with -md"
            raise unsupported(file.path, cause)
        tokens = file.metadata.get("tokenizer.ggml.tokens")
        if not isinstance(tokens, list) or not tokens:
            raise damaged(file.path, "the key tokenizer.ggml.tokens is missing or is no list of tokens")
        self.vocabulary = len(tokens)
        self.width = keys.integer("embedding_length")
        self._context = keys.integer("context_length")
        self.scaling = read_scaling(keys, self._context)
        self._refuse_other_computations()

    def take_counted_blocks_as_layers(self) -> None:
        """For a file whose draft blocks, if it has them, come after those of its block_count."""
        keys = self.keys
        keys.layers, keys.blocks = keys.blocks, 2 * keys.blocks - keys.layers
        self.layers = range(keys.layers)

    def feed_forward(
        self,
        layer: int,
        mixture: Mixture | None,
        *,
        norm: str = "ffn_norm",
        post_norm: bool = False,
        activation: Activation = Activation.SILU,
        shared_clamp: float = 0.0,
        routed_clamp: float = 0.0,
    ) -> FeedForward:
        """`mixture` is None if the architecture has only dense layers. `norm` names the norm of the input."""
        tensors, block = self.tensors, f"blk.{layer}"
        shared = router = routed = shared_gate = None
        # Looking for the experts as well makes the complaint about a lost router name the router.
        if mixture and (f"{block}.ffn_gate_inp" in tensors or f"{block}.ffn_down_exps" in tensors):
            router = self._router(block, mixture)
            routed = self._experts(layer, router.weights.rows, routed_clamp)
            if mixture.shared_expert:
                shared = self._mlp(layer, "_shexp", "expert_shared_feed_forward_length", shared_clamp)
            if mixture.shared_gate:
                shared_gate = tensors.single_row(f"{block}.ffn_gate_inp_shexp", self.width)
        else:
            shared = self._mlp(layer, "", "feed_forward_length", shared_clamp)
        return FeedForward(
            norm=tensors.vector(f"{block}.{norm}", self.width),
            shared=shared and replace(shared, activation=activation),
            router=router,
            routed=routed and replace(routed, activation=activation),
            post_norm=tensors.vector(f"{block}.post_ffw_norm", self.width) if post_norm else None,
            shared_gate=shared_gate,
        )

    def model(
        self,
        layers: Iterable[Layer],
        *,
        embedding_scale: float = 1.0,
        residual_scale: float = 1.0,
        logit_divisor: float = 1.0,
    ) -> ModelSpec:
        tensors, shape = self.tensors, (self.vocabulary, self.width)
        embedding = tensors.table("token_embd", *shape)
        spec = ModelSpec(
            architecture=self.architecture,
            width=self.width,
            vocabulary=self.vocabulary,
            trained_context=self._context,
            epsilon=self.keys.number("attention.layer_norm_rms_epsilon", low=1e-30, high=1),
            embedding_scale=embedding_scale,
            residual_scale=residual_scale,
            logit_divisor=logit_divisor,
            embedding=embedding,
            layers=tuple(layers),
            output_norm=tensors.vector("output_norm", self.width),
            output=tensors.projection("output", *shape) if "output" in tensors else embedding,
        )
        tensors.refuse_surplus(skipped_blocks=range(self.keys.layers, self.keys.blocks))
        return spec

    def _refuse_other_computations(self) -> None:
        """llama.cpp obeys these keys in every architecture. Ignoring one would give wrong results without a sign."""
        if not self.keys.flag("attention.causal", True):
            raise unsupported(self._path, "its attention.causal is false, and pyllama has only causal attention")
        if (width := self.keys.integer("embedding_length_out", 0, low=0)) not in (0, self.width):
            raise unsupported(self._path, f"its embedding_length_out is {width}, but pyllama needs {self.width}")

    def _router(self, block: str, mixture: Mixture) -> Router:
        experts = self.keys.integer("expert_count")
        used = self.keys.integer("expert_used_count", high=experts)
        if experts > MAX_EXPERTS or used > MAX_EXPERTS_USED:
            cause = f"it uses {used} of {experts} experts, but pyllama allows {MAX_EXPERTS_USED} of {MAX_EXPERTS}"
            raise unsupported(self._path, cause)
        groups, groups_used = self._expert_groups(experts, used)
        weights = self.tensors.projection(f"{block}.ffn_gate_inp", experts, self.width)
        bias = self.tensors.vector(f"{block}.exp_probs_b", experts, "bias") if mixture.selection_bias else None
        return Router(weights, bias, used, mixture.gating, mixture.normalize, mixture.scale, groups, groups_used)

    def _expert_groups(self, experts: int, used: int) -> tuple[int, int]:
        """How many there are, and how many of them are used."""
        groups = self.keys.integer("expert_group_count", 1, low=0, high=MAX_EXPERT_GROUPS)
        if groups <= 1:
            return 1, 1
        size, rest = divmod(experts, groups)
        if rest or size < 2:
            raise self.keys.wrong("expert_group_count", groups, f"a divisor of {experts} that leaves 2 in a group")
        return groups, self.keys.integer("expert_group_used_count", low=-(-used // size), high=groups)

    def _hidden_size(self, layer: int, key: str, down: str) -> int:
        return self.keys.integers(key, 0, low=0)[layer] or self.tensors.last_dimension(down)

    def _mlp(self, layer: int, suffix: str, size_key: str, clamp: float) -> Mlp:
        gate, up, down = (f"blk.{layer}.ffn_{part}{suffix}" for part in ("gate", "up", "down"))
        hidden, take = self._hidden_size(layer, size_key, down), self.tensors.projection
        return Mlp(take(gate, hidden, self.width), take(up, hidden, self.width), take(down, self.width, hidden), clamp)

    def _experts(self, layer: int, experts: int, clamp: float) -> Mlp:
        def stack(part: str, rows: int, columns: int) -> Matrix:
            return self.tensors.experts(f"blk.{layer}.ffn_{part}_exps", experts, rows, columns)

        hidden = self._hidden_size(layer, "expert_feed_forward_length", f"blk.{layer}.ffn_down_exps")
        if f"blk.{layer}.ffn_gate_up_exps" in self.tensors:
            both = stack("gate_up", 2 * hidden, self.width)
            gate, up = (
                Matrix(both.tensor, first, hidden, both.bias and replace(both.bias, first=first, size=hidden))
                for first in (0, hidden)
            )
        else:
            gate, up = stack("gate", hidden, self.width), stack("up", hidden, self.width)
        return Mlp(gate, up, stack("down", self.width, hidden), clamp)
