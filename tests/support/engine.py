"""Drives the native step directly, on a pool of any shape."""

import numpy as np

from pyllama.modelfile import open_model
from pyllama.models import ModelSpec, describe
from pyllama.models.loader import load_weights
from pyllama.native.decoder import Decoder
from pyllama.native.limits import Limits
from pyllama.native.model import Model
from pyllama.native.runtime import PAGE_TOKENS, Isa, Pool


def make_decoder(path, *, isa=None, kv="f16", threads=2, nodes=1, tokens=512, context=1024, pages=64, mapped=False):
    """Unpinned workers, dealt to pretended nodes and L3 groups. `kv` is a type, or one for K and one for V.

    A spec may stand in for the path.
    """
    specs = [(-1, worker % nodes, worker // nodes % 3, 3) for worker in range(threads)]
    shares = [sum(worker[1] == node for worker in specs) for node in range(nodes)]
    model = Model(path if isinstance(path, ModelSpec) else describe(open_model(path)), Isa(isa), shares, mapped)
    model.allocate(Pool(specs, [-1] * nodes, False))
    load_weights(model, None)
    key, value = (kv, kv) if isinstance(kv, str) else kv
    limits = Limits(
        tokens=tokens, sequences=8, context=context, key_type=key, value_type=value, pages=(pages, pages), states=16
    )
    return Decoder(model, limits)


class States:
    """Gives a sequence's entry of a batch its states, which take turns in two buffers. Other models ignore them."""

    def __init__(self, first_buffer=0):
        self._buffers = [first_buffer, first_buffer + 1]
        self._state = (-1, 0)

    def entry(self, tokens, position, outputs, tables):
        self._buffers.reverse()
        read, self._state = self._state, (self._buffers[0], position + len(tokens))
        return tokens, position, outputs, tables, [read, self._state]


def logits_of(path, tokens, *, chunk=None, **options):
    """The logits after every token, computed `chunk` tokens at a time on shuffled pages."""
    chunk = chunk or len(tokens)
    pages = -(-len(tokens) // PAGE_TOKENS)
    decoder = make_decoder(path, tokens=chunk, context=len(tokens), pages=pages, **options)
    rng = np.random.default_rng(chunk)
    tables = [rng.permutation(pages).astype(np.int32) for _ in range(2)]
    parts = [(tokens[at : at + chunk], at) for at in range(0, len(tokens), chunk)]
    states = States()
    return np.concatenate([decoder.step([states.entry(part, at, len(part), tables)], 0) for part, at in parts])
