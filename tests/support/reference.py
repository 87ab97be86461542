"""A slow, plain forward pass over a ModelSpec, with weights dequantized by the gguf package."""

import functools

import numpy as np

from pyllama.models.spec import Activation, Gating
from tests.support.blocks import dequantize


def reference_logits(spec, tokens):
    """The logits after each token, as (len(tokens), vocabulary)."""
    return _project(spec.output, _norm(_trunk(spec, tokens), spec.output_norm, spec.epsilon)) / spec.logit_divisor


def reference_drafts(spec, tokens, count):
    """The logits of the draft heads for the next `count` tokens, each of which is the argmax of the row before."""
    hidden = _trunk(spec, tokens)
    hidden = _norm(hidden, spec.output_norm if spec.hidden_after_norm else None, spec.epsilon)
    hidden, tokens, rows = np.concatenate([np.zeros_like(hidden[:1]), hidden[:-1]]), list(tokens), []
    for index in range(count):
        head = spec.draft_heads[min(index, len(spec.draft_heads) - 1)]
        halves = (_matrix(head.embedding)[tokens], head.token_norm), (hidden, head.hidden_norm)
        joined = np.concatenate([_norm(x, norm, spec.epsilon) for x, norm in halves], axis=1)
        y = _layers(spec, [head.layer], _project(head.join, joined), tokens)[-1:]
        normalized = _norm(y, head.output_norm, spec.epsilon)
        rows.append(_project(head.output, normalized)[0])
        hidden = np.concatenate([hidden, normalized if spec.hidden_after_norm else y])
        tokens.append(int(rows[-1].argmax()))
    return np.array(rows)


def _trunk(spec, tokens):
    x = spec.embedding_scale * _matrix(spec.embedding)[list(tokens)]
    if spec.streams:
        x = np.repeat(x[:, None], spec.streams.count, axis=1)
    return _block_input(spec, spec.streams and spec.streams.output, _layers(spec, spec.layers, x, tokens))


def _layers(spec, layers, x, tokens):
    kinds = {"ordinary": _attention, "latent": _LatentAttention(), "compressed": _compressed_attention}
    kinds["recurrent"] = _recurrence
    for layer in layers:
        for half, compute, connection in (
            (layer.attention, kinds[layer.attention.kind], layer.attention_connection),
            (layer.feed_forward, functools.partial(_feed_forward, tokens), layer.feed_forward_connection),
        ):
            y = compute(half, _norm(_block_input(spec, connection, x), half.norm, spec.epsilon), spec.epsilon)
            y = spec.residual_scale * _norm(y, half.post_norm, spec.epsilon)
            x = _mix_streams(spec, connection, x, y) if connection else x + y
    return x


def as_cached(x, part="rows"):
    """Keys, values or shared rows, as they come out of the KV cache. The tests of its types put their rounding here."""
    return x


def _connection_logits(spec, connection, streams):
    """For the block's input, for its output, and for the streams in each other."""
    n, count = streams.shape[:2]
    weights = _matrix(connection.weights).reshape(count * spec.width, -1)
    scales = np.repeat(np.resize(_vector(connection.scales), 3), [count, count, count * count])[: weights.shape[1]]
    logits = _unit_rms(streams.reshape(n, -1), spec.epsilon) @ weights * scales + _vector(connection.bias)
    return np.split(logits, [count, 2 * count], axis=-1)


def _block_input(spec, connection, x):
    if not connection:
        return x
    return ((_sigmoid(_connection_logits(spec, connection, x)[0]) + spec.streams.epsilon)[..., None] * x).sum(1)


def _mix_streams(spec, connection, streams, y):
    _, post, mix = _connection_logits(spec, connection, streams)
    count, epsilon = spec.streams.count, spec.streams.epsilon
    mix = _softmax(mix.reshape(-1, count, count)) + epsilon  # (tokens, from, to)
    for axis in [1] + [2, 1] * (spec.streams.sinkhorn_rounds - 1):
        mix = mix / (mix.sum(axis, keepdims=True) + epsilon)
    return 2 * _sigmoid(post)[..., None] * y[:, None] + mix.swapaxes(1, 2) @ streams


def _read(tensor):
    stored = np.fromfile(tensor.path, np.uint8, tensor.nbytes, offset=tensor.offset)
    return dequantize(stored.reshape(*tensor.shape[:-1], -1), tensor.type)


def _vector(vector):
    values = _read(vector.tensor)
    return (values.T if vector.transposed else values)[..., vector.first : vector.first + vector.size]


def _matrix(matrix):
    if matrix.transposes:
        return _matrix(matrix.transposes).swapaxes(-1, -2)
    return _read(matrix.tensor)[..., matrix.first_row : matrix.first_row + matrix.rows, :]


def _project(matrix, x):
    """A stack of experts puts an axis of experts in front."""
    return x @ _matrix(matrix).swapaxes(-1, -2) + (_vector(matrix.bias)[..., None, :] if matrix.bias else 0)


def _unit_rms(x, epsilon):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)


def _norm(x, weights, epsilon):
    return _vector(weights) * _unit_rms(x, epsilon) if weights else x


def _sigmoid(x):
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def _softmax(x, sink=-np.inf):
    top = x.max(-1, keepdims=True)
    e = np.exp(x - top)
    return e / (e.sum(-1, keepdims=True) + np.exp(sink - top))


def _rotate(x, rope, stride=1, last=False):
    """Row i lies at the position i * stride. `last` turns the last elements of a head in place of the first."""
    if not rope:
        return x
    pairs = np.arange(len(rope.frequencies))
    first, second = (2 * pairs, 2 * pairs + 1) if rope.adjacent else (pairs, pairs + len(pairs))
    if last:
        first, second = (places + x.shape[-1] - 2 * len(pairs) for places in (first, second))
    frequencies = np.array(rope.frequencies) / (_vector(rope.factors) if rope.factors else 1)
    angles = stride * np.arange(len(x))[:, None, None] * frequencies
    turned = rope.magnitude * (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles)
    x = x.copy()
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def _rotated_heads(a, x, norm, epsilon):
    heads = (len(x), -1, a.head_size)
    return _rotate(_norm(x if a.norms_span_heads else x.reshape(heads), norm, epsilon).reshape(heads), a.rope)


def _chosen_blocks(a, u, epsilon):
    """Whether a key lies in a chosen block, as (heads, queries, keys)."""
    n, indexer = len(u), a.indexer
    q = _rotate(_norm(_project(indexer.q, u).reshape(n, a.kv_heads, -1), indexer.q_norm, epsilon), a.rope)
    k = _rotate(_norm(_project(indexer.k, u)[:, None], indexer.k_norm, epsilon), a.rope)[:, 0]
    ratings = np.maximum.reduceat(q.swapaxes(0, 1) @ k.T, np.arange(0, n, indexer.block_size), axis=-1)
    block = np.arange(n) // indexer.block_size
    age = block[:, None] - np.arange(block[-1] + 1)
    chosen = _ranks(np.select([age < 0, age < indexer.newest], [-np.inf, np.inf], ratings)) < indexer.blocks
    return np.repeat(chosen[..., block], a.heads // a.kv_heads, axis=0)


def _attention(a, u, epsilon):
    n = len(u)
    q, gate = _project(a.q, u), a.gate and _project(a.gate, u)
    if a.gates_in_q:
        q, gate = np.moveaxis(q.reshape(n, a.heads, 2, -1), 2, 0)
    q = _rotated_heads(a, q, a.q_norm, epsilon)
    k = _rotated_heads(a, _project(a.k, u), a.k_norm, epsilon)
    v = _project(a.v, u).reshape(n, -1, a.value_size)
    k, v = (np.repeat(x, a.heads // a.kv_heads, axis=1) for x in (as_cached(k, "keys"), as_cached(v, "values")))
    scores = a.score_scale * q.transpose(1, 0, 2) @ k.transpose(1, 2, 0)  # (heads, queries, keys)
    age = np.arange(n)[:, None] - np.arange(n)
    seen = (age >= 0) & (age < (a.window or n))
    if a.indexer:
        seen = seen & _chosen_blocks(a, u, epsilon)
    weights = _softmax(np.where(seen, scores, -np.inf), _vector(a.sinks)[:, None, None] if a.sinks else -np.inf)
    o = (weights @ v.transpose(1, 0, 2)).transpose(1, 0, 2)
    if gate is not None:
        o = o * _sigmoid(gate).reshape(n, a.heads, -1)
    return a.output_scale * _project(a.output, o.reshape(n, -1))


class _LatentAttention:
    """The naive form, which expands every head's keys and values. It keeps an indexer's choice for later layers."""

    def __call__(self, a, u, epsilon):
        n = len(u)
        z = _norm(_project(a.compress_q, u), a.q_norm, epsilon) if a.compress_q else u
        q_plain, q_rotated = np.split(_project(a.q, z).reshape(n, a.heads, -1), [a.plain_size], -1)
        latent, k_rotated = np.split(_project(a.kv, u), [a.latent_size], -1)
        latent = as_cached(_norm(latent, a.kv_norm, epsilon))
        scores = q_plain.swapaxes(0, 1) @ (latent @ _matrix(a.keys)).swapaxes(1, 2)  # (heads, queries, keys)
        scores += _rotate(q_rotated, a.rope).swapaxes(0, 1) @ as_cached(_rotate(k_rotated[:, None], a.rope)[:, 0]).T
        scores *= a.score_scale * (1 + a.temperature * np.log1p(np.arange(n) // a.temperature_length))[:, None]
        seen = np.tri(n, dtype=bool)
        if a.indexer:
            ratings = _ratings(a.indexer, u, z, _index_keys(a.index_key, a.indexer.rope, u))
            self.ranks = _ranks(np.where(seen, ratings, -np.inf))
        if a.chosen:
            seen &= self.ranks < a.chosen
        o = _softmax(np.where(seen, scores, -np.inf)) @ _project(a.values, latent)
        return _project(a.output, o.swapaxes(0, 1).reshape(n, -1))


def _index_keys(key, rope, u):
    k = _project(key.k, u)
    k = _norm(k - k.mean(-1, keepdims=True), key.norm, key.epsilon) + (_vector(key.bias) if key.bias else 0)
    return _rotate(k[:, None], rope)[:, 0]


def _ratings(indexer, u, z, keys, last=False):
    q = _rotate(_project(indexer.q, z).reshape(len(u), indexer.heads, -1), indexer.rope, last=last)
    return (_project(indexer.weights, u)[..., None] * np.maximum(q @ keys.T, 0)).sum(1)


def _summaries(a, compressor, u, epsilon):
    size, blocks = compressor.norm.size, len(u) // a.ratio
    values, scores = (
        _project(matrix, u[: blocks * a.ratio]).reshape(blocks, a.ratio, matrix.rows)
        for matrix in (compressor.values, compressor.scores)
    )
    scores = scores + (_vector(compressor.score_bias) if compressor.score_bias else 0)

    def with_block_before(x, nothing):
        before = np.concatenate([np.full_like(x[:1], nothing), x[:-1]])
        return np.concatenate([before[..., :size], x[..., size:]], axis=1)

    if compressor.values.rows > size:
        values, scores = with_block_before(values, 0), with_block_before(scores, -np.inf)
    pooled = (_softmax(scores.swapaxes(1, 2)) * values.swapaxes(1, 2)).sum(-1)
    return _rotate(_norm(pooled, compressor.norm, epsilon)[:, None], a.rope, a.ratio, last=True)[:, 0]


def _compressed_attention(a, u, epsilon):
    n = len(u)
    z = _norm(_project(a.compress_q, u), a.q_norm, epsilon)
    q = _rotate(_unit_rms(_project(a.q, z).reshape(n, a.heads, -1), epsilon), a.rope, last=True)
    rows = _rotate(_norm(_project(a.kv, u), a.kv_norm, epsilon)[:, None], a.rope, last=True)[:, 0]
    seen = np.tri(n, dtype=bool) & ~np.tri(n, k=-a.window, dtype=bool)
    if a.compressor:
        summaries = _summaries(a, a.compressor, u, epsilon)
        complete = np.arange(len(summaries)) < (np.arange(n)[:, None] + 1) // a.ratio
        if a.chosen:
            ratings = _ratings(a.indexer, u, z, _summaries(a, a.index_compressor, u, epsilon), last=True)
            complete &= _ranks(np.where(complete, ratings, -np.inf)) < a.chosen
        rows, seen = np.concatenate([rows, summaries]), np.concatenate([seen, complete], axis=1)
    rows = as_cached(rows)
    scores = np.where(seen[:, None], a.score_scale * q @ rows.T, -np.inf)  # (queries, heads, rows)
    o = _rotate(_softmax(scores, _vector(a.sinks)[:, None] if a.sinks else -np.inf) @ rows, a.rope, -1, last=True)
    groups = _project(a.group_output, o.reshape(n, a.group_output.experts, -1).swapaxes(0, 1))
    return _project(a.output, groups.swapaxes(0, 1).reshape(n, -1))


def _recurrence(r, u, epsilon):
    n, size, per_key = len(u), r.head_size, r.value_heads // r.key_heads
    m, z = _project(r.qkv, u), r.gate and _project(r.gate, u)
    if not r.gate:
        parts = np.split(m.reshape(n, r.key_heads, -1), [size, 2 * size, (2 + per_key) * size], axis=-1)
        *m, z = (part.reshape(n, -1) for part in parts)
        m = np.concatenate(m, axis=1)
    b, a = _project(r.beta, u), r.alpha and _project(r.alpha, u)
    if not r.alpha:
        b, a = (half.reshape(n, -1) for half in np.split(b.reshape(n, r.key_heads, -1), 2, axis=-1))
    taps = _vector(r.conv)
    m = np.concatenate([np.zeros_like(m, shape=(len(taps) - 1, m.shape[1])), m])
    c = sum(tap * m[i : i + n] for i, tap in enumerate(taps))
    q, k, v = np.split((c * _sigmoid(c)).reshape(n, -1, size), [r.key_heads, 2 * r.key_heads], axis=1)
    key_head = np.arange(r.value_heads) % r.key_heads if r.tiled else np.arange(r.value_heads) // per_key
    q, k = ((x / np.sqrt((x * x).sum(-1, keepdims=True) + epsilon))[:, key_head] for x in (q, k))
    beta, gamma = _sigmoid(b), np.exp(_vector(r.decay) * np.logaddexp(0, a + _vector(r.decay_bias)))
    state, o = np.zeros((r.value_heads, size, size)), np.empty_like(v)
    for t in range(n):
        state *= gamma[t, :, None, None]
        delta = beta[t, :, None] * (v[t] - np.einsum("hij,hi->hj", state, k[t]))
        state += k[t, :, :, None] * delta[:, None]
        o[t] = np.einsum("hij,hi->hj", state, q[t]) / np.sqrt(size)
    return _project(r.output, _norm(o, r.head_norm, epsilon).reshape(n, -1) * z * _sigmoid(z))


def _mlp(mlp, u):
    gate, up, limit = _project(mlp.gate, u), _project(mlp.up, u), mlp.clamp or np.inf
    low_gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    hidden = {
        Activation.SILU: lambda: np.minimum(gate * _sigmoid(gate), limit) * up,
        Activation.EARLY_CLAMP_SILU: lambda: low_gate * _sigmoid(low_gate) * up,
        Activation.OAI: lambda: low_gate * _sigmoid(1.702 * low_gate) * (up + 1),
    }
    return _project(mlp.down, hidden[mlp.activation]())


def _ranks(x):
    """0 for the largest of each row. Ties go to the lower index."""
    return np.argsort(-x, axis=-1, kind="stable").argsort(axis=-1)


_GATINGS = {
    Gating.SOFTMAX: _softmax,
    Gating.SIGMOID: _sigmoid,
    Gating.SQRT_SOFTPLUS: lambda x: np.sqrt(np.logaddexp(0, x)),
}


def _route(router, u, tokens):
    """Each expert's weight for each token: zero unless it is chosen."""
    scores = _GATINGS[router.gating](_project(router.weights, u))
    biased = scores + (_vector(router.selection_bias) if router.selection_bias else 0)
    groups = biased.reshape(len(u), router.groups, -1)
    kept = _ranks(np.sort(groups)[..., -2:].sum(-1)) < router.groups_used
    biased = np.where(kept[..., None], groups, -np.inf).reshape(biased.shape)
    weights = np.where(_ranks(biased) < router.used, scores, 0)
    if table := router.token_experts and router.token_experts.tensor:
        experts = np.fromfile(table.path, np.int32, table.nbytes // 4, offset=table.offset).reshape(table.shape)
        weights = scores * (experts[list(tokens), :, None] == np.arange(scores.shape[1])).sum(1, dtype=scores.dtype)
    if router.normalize:
        weights /= np.maximum(weights.sum(-1, keepdims=True), 2**-14)
    return router.scale * weights


def _feed_forward(tokens, f, u, _epsilon):
    y = _mlp(f.shared, u) if f.shared else 0
    if f.shared_gate:
        y = y * _sigmoid(u @ _vector(f.shared_gate).reshape(-1, 1))
    if f.router:
        y = y + (_route(f.router, u, tokens).T[..., None] * _mlp(f.routed, u)).sum(0)
    return y
