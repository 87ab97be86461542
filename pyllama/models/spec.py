"""An architecture as data: what each layer of the one decoder block contains.

The native step knows these features and no model names. Shapes are (out, in), or (experts, out, in).
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar

from pyllama.modelfile import TensorInfo
from pyllama.modelfile.weight_types import storage
from pyllama.models.faults import unsupported


@dataclass(frozen=True)
class Matrix:
    """`rows` rows from `first_row` on, in each expert of a tensor. A fused tensor gives several matrices."""

    tensor: TensorInfo
    first_row: int
    rows: int
    bias: "Vector | None" = None
    transposes: "Matrix | None" = None  # it is made from this one when it is loaded, and `tensor` is in no file

    def __post_init__(self) -> None:
        tensor = self.tensor
        unit = storage(tensor.type).unit_rows
        if self.first_row % unit or self.rows % unit:
            cause = f"{tensor.name} has a part of {self.rows} rows, but {tensor.type.name} stores {unit} rows as one"
            raise unsupported(tensor.path, cause)

    @property
    def columns(self) -> int:
        return self.tensor.shape[-1]

    @property
    def experts(self) -> int:
        return self.tensor.shape[0] if len(self.tensor.shape) == 3 else 1


@dataclass(frozen=True)
class Vector:
    """`size` elements from `first` on, of an F32, F16 or BF16 tensor. A bias of experts has a row for each."""

    tensor: TensorInfo
    first: int
    size: int
    transposed: bool = False  # its rows are the tensor's columns

    @property
    def experts(self) -> int:
        return self.tensor.shape[self.transposed] if len(self.tensor.shape) == 2 else 1


@dataclass(frozen=True)
class IndexTable:
    """An I32 tensor, all of whose entries must be from 0 to below `bound`."""

    tensor: TensorInfo
    bound: int


@dataclass(frozen=True)
class Rope:
    """Pair i turns by position * frequencies[i] / factors[i], and is then multiplied by `magnitude`."""

    frequencies: tuple[float, ...]  # with linear or YaRN scaling folded in; one for each pair
    factors: Vector | None
    magnitude: float
    adjacent: bool  # pairs are (2i, 2i + 1), else (i, i + pairs)


@dataclass(frozen=True)
class BlockIndexer:
    """Chooses the blocks of positions that a token sees, for each KV head. It uses its layer's RoPE.

    A block's rating is the best score of the head's query with one of the block's keys.
    """

    block_size: int
    blocks: int  # that a token sees
    newest: int  # of those, how many are its last ones, whatever their rating
    q: Matrix  # a query for each KV head
    k: Matrix  # one key for all
    q_norm: Vector
    k_norm: Vector


@dataclass(frozen=True)
class Attention:
    """Ordinary attention: each group of heads shares a KV head."""

    kind: ClassVar[str] = "ordinary"

    norm: Vector
    heads: int
    kv_heads: int
    head_size: int  # of a query or a key
    value_size: int
    window: int  # keys that a position sees, its own included; 0: all
    score_scale: float
    q: Matrix
    k: Matrix
    v: Matrix
    output: Matrix
    q_norm: Vector | None
    k_norm: Vector | None
    rope: Rope | None
    gate: Matrix | None  # one row for each head, or for each element of each head
    post_norm: Vector | None
    norms_span_heads: bool  # q_norm and k_norm each run over all heads at once
    sinks: Vector | None  # for each head, one more score in its softmax, which has no value
    output_scale: float
    indexer: BlockIndexer | None = None
    gates_in_q: bool = False  # in place of `gate`: in `q`, each head's query is followed by a gate for each element

    @property
    def matrices(self) -> tuple[Matrix | None, ...]:
        indexing = (self.indexer.q, self.indexer.k) if self.indexer else ()
        return self.q, self.k, self.v, self.gate, self.output, *indexing


@dataclass(frozen=True)
class Indexer:
    """Rates key j for a token as the sum over heads of weight * max(0, query . key[j])."""

    heads: int
    head_size: int
    q: Matrix  # reads the attention's compressed query
    weights: Matrix
    rope: Rope


@dataclass(frozen=True)
class IndexKey:
    """A position's key for an indexer: a product, a layer norm, and the indexer's RoPE."""

    k: Matrix
    norm: Vector
    bias: Vector
    epsilon: float


@dataclass(frozen=True)
class LatentAttention:
    """A position caches one row for all heads: a latent, and a rotated part that ends every head's key."""

    kind: ClassVar[str] = "latent"
    window: ClassVar[int] = 0
    post_norm: ClassVar[None] = None

    norm: Vector
    heads: int
    latent_size: int
    plain_size: int  # a head's query and key have so many elements, and then the rotated ones
    rotated_size: int
    score_scale: float  # at position p, times 1 + temperature * ln(1 + p // temperature_length)
    temperature: float
    temperature_length: int
    compress_q: Matrix | None  # if present, `q` reads its result after `q_norm`
    q_norm: Vector | None
    q: Matrix
    kv: Matrix  # gives the latent, before `kv_norm`, and the rotated part
    kv_norm: Vector
    keys: Matrix  # (heads, latent, plain): the transpose of what turns a latent into each head's key
    values: Matrix  # (heads, value, latent)
    output: Matrix
    rope: Rope
    chosen: int = 0  # a token sees only so many positions, those that an indexer rates highest; 0: all
    indexer: Indexer | None = None  # None with `chosen`: the last layer that had one has made the choice
    index_key: IndexKey | None = None

    @property
    def matrices(self) -> tuple[Matrix | None, ...]:
        indexer = (self.indexer.q, self.indexer.weights, self.index_key.k) if self.indexer and self.index_key else ()
        return self.compress_q, self.q, self.kv, self.keys, self.values, self.output, *indexer


@dataclass(frozen=True)
class Compressor:
    """Pools a block of positions into a summary: for each element, the mean of the values by the softmax of the scores.

    With twice as many rows as `norm`, it takes their second half from its block, and the first from the block before.
    """

    values: Matrix
    scores: Matrix
    score_bias: Vector  # a row for each position of a block
    norm: Vector


@dataclass(frozen=True)
class CompressedAttention:
    """All heads see the same rows, each both key and value: a window's, and a summary of each block of positions."""

    kind: ClassVar[str] = "compressed"
    post_norm: ClassVar[None] = None

    norm: Vector
    heads: int
    head_size: int
    window: int
    score_scale: float
    compress_q: Matrix
    q_norm: Vector
    q: Matrix  # each head's query then gets a norm without weights
    kv: Matrix
    kv_norm: Vector
    sinks: Vector
    group_output: Matrix  # (groups of heads, rows, a group's results)
    output: Matrix
    rope: Rope  # on the last elements of everything, and undone on the result
    ratio: int  # positions in a block; 0: there are no summaries
    compressor: Compressor | None
    chosen: int = 0  # a token sees only so many summaries, those that the indexer rates highest; 0: all
    indexer: Indexer | None = None
    index_compressor: Compressor | None = None  # its summaries are the indexer's keys

    @property
    def matrices(self) -> tuple[Matrix | None, ...]:
        indexer = (self.indexer.q, self.indexer.weights) if self.indexer else ()
        compressors = (m for c in (self.compressor, self.index_compressor) if c for m in (c.values, c.scores))
        return self.compress_q, self.q, self.kv, self.group_output, self.output, *indexer, *compressors


@dataclass(frozen=True)
class Recurrence:
    """A gated delta net in the place of attention: no KV, but a square matrix of state for each value head.

    q, k and v pass through a short convolution over the tokens. The gate z multiplies a head's result after its norm.
    """

    kind: ClassVar[str] = "recurrent"
    window: ClassVar[int] = 0
    post_norm: ClassVar[None] = None

    norm: Vector
    key_heads: int
    value_heads: int
    head_size: int
    tiled: bool  # value head h goes with key head h % key_heads; else each key head's are neighbours
    qkv: Matrix  # all q, all k, all v; without `gate`, for each key head its q, k, v and z
    gate: Matrix | None
    beta: Matrix  # gives b, whose sigmoid is the strength of an update; without `alpha`, for each key head b and then a
    alpha: Matrix | None  # gives a. The state decays by exp(decay * softplus(a + decay_bias))
    conv: Vector  # a row for each tap, the last of which meets the token itself
    decay: Vector
    decay_bias: Vector
    head_norm: Vector
    output: Matrix

    @property
    def matrices(self) -> tuple[Matrix | None, ...]:
        return self.qkv, self.gate, self.beta, self.alpha, self.output


# Every kind has `kind`, `norm`, `post_norm`, `window` and `matrices`. Only the kind's own code reads the rest.
AnyAttention = Attention | LatentAttention | CompressedAttention | Recurrence


class Activation(IntEnum):
    """With g and y for the products with gate and up, and y clipped to the clamp c. The numbers are the native ones."""

    SILU = 0  # min(silu(g), c) * y
    EARLY_CLAMP_SILU = 1  # silu(min(g, c)) * y
    OAI = 2  # min(g, c) * sigmoid(1.702 * min(g, c)) * (y + 1)


class Gating(IntEnum):
    """From a router's logits to scores. The numbers are those of the key expert_gating_func."""

    SOFTMAX = 1
    SIGMOID = 2
    SQRT_SOFTPLUS = 4


@dataclass(frozen=True)
class Mlp:
    gate: Matrix
    up: Matrix
    down: Matrix
    clamp: float  # 0: none
    activation: Activation = Activation.SILU


@dataclass(frozen=True)
class Router:
    weights: Matrix
    selection_bias: Vector | None
    used: int
    gating: Gating
    normalize: bool
    scale: float
    groups: int = 1  # equal runs of experts, each scored by the sum of its two best
    groups_used: int = 1  # a token's experts come from the best so many
    token_experts: IndexTable | None = None  # (vocabulary, used): in place of a choice by the scores


@dataclass(frozen=True)
class FeedForward:
    """A dense layer has only `shared`; a mixture has `router` and `routed`, and perhaps `shared` too."""

    norm: Vector
    shared: Mlp | None
    router: Router | None
    routed: Mlp | None
    post_norm: Vector | None
    shared_gate: Vector | None = None  # the sigmoid of its product with the input scales the result of `shared`


@dataclass(frozen=True)
class HyperConnection:
    """Computes from the residual's streams how a block reads them, and how they take in its output and each other."""

    weights: Matrix  # (streams, width, products), in F32
    scales: Vector  # one for each of those three kinds of product; before the output head there is only the first
    bias: Vector


@dataclass(frozen=True)
class Streams:
    """A residual of several streams, with a hyper-connection at each block."""

    count: int
    sinkhorn_rounds: int
    epsilon: float
    output: HyperConnection


@dataclass(frozen=True)
class Layer:
    attention: AnyAttention
    feed_forward: FeedForward
    attention_connection: HyperConnection | None = None
    feed_forward_connection: HyperConnection | None = None


@dataclass(frozen=True)
class DraftHead:
    """An MTP head: from a token and the hidden state of the position before it, it predicts the next token."""

    embedding: Matrix
    token_norm: Vector
    hidden_norm: Vector
    join: Matrix  # reads the normalized embedding, and then the normalized hidden state
    layer: Layer
    output_norm: Vector
    output: Matrix


@dataclass(frozen=True)
class ModelSpec:
    architecture: str
    width: int
    vocabulary: int
    trained_context: int
    epsilon: float
    embedding_scale: float
    residual_scale: float
    logit_divisor: float
    embedding: Matrix
    layers: tuple[Layer, ...]
    output_norm: Vector
    output: Matrix  # equal to `embedding` when the two are tied
    streams: Streams | None = None
    draft_heads: tuple[DraftHead, ...] = ()  # those in use
    hidden_after_norm: bool = False  # they read the trunk's hidden state, and each other's, after its final norm
    warnings: tuple[str, ...] = ()  # about a file that runs, but not quite as its model was meant to
