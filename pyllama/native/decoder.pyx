"""The step: a model with its KV pages and scratch memory."""

cimport cython
from libcpp.vector cimport vector

import numpy as np

from pyllama.native.limits import KV_TYPES

from pyllama.native.api cimport *
from pyllama.native.model cimport Model
from pyllama.native.runtime cimport Flag

from pyllama.native.limits import Sizes

PHASES = (
    "rows", "streams", "qkv", "indexer", "choice", "attention", "fold", "recurrence", "attention output",
    "router", "gate/up", "down", "head",
)
STATE_LOG = PL_STATE_LOG
TALLIES = ("busy_ns", "wait_ns", "bytes", "operations", "barriers", "cost")


cdef pl_limits checked(limits) except *:
    cdef pl_limits c
    c.tokens, c.sequences, c.context = limits.tokens, limits.sequences, limits.context
    c.key_type, c.value_type = KV_TYPES[limits.key_type], KV_TYPES[limits.value_type]
    c.pages[0], c.pages[1] = limits.pages
    c.states = limits.states
    if not (0 < c.tokens <= 1 << 16 and 0 < c.sequences <= 1 << 16 and 0 < c.context <= 1 << 30):
        raise ValueError("the step's limits are out of range")
    if not (0 <= c.pages[0] <= 1 << 26 and 0 <= c.pages[1] <= 1 << 26 and 0 <= c.states <= 1 << 26):
        raise ValueError("too many KV pages")
    return c


def measure(Model model not None, limits):
    cdef pl_limits c = checked(limits)
    cdef pl_sizes sizes
    model.isa.table.measure(&model.description, &c, &sizes)
    return Sizes(
        shared_scratch=sizes.shared_scratch,
        worker_scratch=sizes.worker_scratch,
        page_bytes=(sizes.page[0], sizes.page[1]),
        position_bytes=(sizes.saved[0], sizes.saved[1]),
        hidden_bytes=(sizes.saved_hidden[0], sizes.saved_hidden[1]),
        state_bytes=sizes.state,
        kv_by_head=bool(sizes.kv_by_head),
    )


@cython.no_gc_clear
cdef class Decoder:
    cdef pl_decoder* handle
    cdef const pl_isa* isa
    cdef pl_limits limits
    cdef readonly Model model
    cdef readonly tuple page_bytes
    cdef readonly object sizes
    cdef int64_t state_bytes
    cdef readonly Flag cancel
    cdef public bint timed

    def __cinit__(self, Model model not None, limits):
        if model.pool is None or model.unmapped:
            raise ValueError("the model has no memory yet")
        self.model, self.isa, self.limits, self.cancel = model, model.isa.table, checked(limits), Flag()
        self.sizes = measure(model, limits)
        self.page_bytes, self.state_bytes = self.sizes.page_bytes, self.sizes.state_bytes
        self.handle = self.isa.create(model.pool.handle, &model.description, &self.limits)
        if not self.handle:
            raise MemoryError

    def __dealloc__(self):
        if self.handle and not self.model.pool.inherited():
            self.isa.destroy(self.handle)

    cdef int check_page(self, int pool, int page) except -1:
        if not (0 <= pool < PL_KV_POOLS and 0 <= page < self.limits.pages[pool]):
            raise IndexError(f"no page {page} in pool {pool}")

    cdef const int32_t* checked_pages(self, int pool, table, const pl_sequence* s, bint drafting) except? NULL:
        if not self.page_bytes[pool]:
            return NULL
        cdef const int32_t[::1] pages = table
        cdef int index, first = max(0, s.position + 1 - self.model.window) if pool else 0
        if pool and drafting:  # only tokens with logits attend, and each reads the hidden state before it
            first = s.position + s.count - s.outputs + 1 - self.model.window if s.outputs else s.position
            first = max(0, min(first, s.position - 1))
        for index in range(first // PL_PAGE_TOKENS, (s.position + s.count - 1) // PL_PAGE_TOKENS + 1):
            self.check_page(pool, pages[index])
        return &pages[0]

    cdef int check_state(self, int buffer) except -1:
        if not 0 <= buffer < self.limits.states:
            raise IndexError(f"no state buffer {buffer}")

    cdef int add_states(self, states, pl_sequence* s, vector[pl_state]& new_states) except -1:
        cdef pl_state state
        s.state.buffer, s.state.position = states[0]
        if s.state.buffer != -1 or s.state.position or s.position:
            self.check_state(s.state.buffer)
        cdef int last = s.state.position, end = s.position + s.count
        if not (0 <= last and 0 <= s.position - last <= PL_STATE_LOG):
            raise ValueError("a state's log does not reach the first token")
        for index in range(1, len(states)):
            state.buffer, state.position = states[index]
            self.check_state(state.buffer)
            if state.buffer == s.state.buffer or not last <= state.position <= end:
                raise ValueError("new states must ascend, in buffers of their own")
            new_states.push_back(state)
            last = state.position
        s.new_state_count = len(states) - 1
        if end - last > PL_STATE_LOG:
            raise ValueError("no state's log reaches the last token")

    def step(self, sequences, int team, bint hidden=False, rehearsed_layer=None, draft_head=None):
        cdef vector[pl_state] new_states
        cdef vector[pl_sequence] entries
        cdef vector[int32_t] tokens
        cdef pl_sequence s
        cdef int32_t token
        cdef int outputs = 0, done
        if not (0 < len(sequences) <= self.limits.sequences and 0 <= team < PL_TEAMS):
            raise ValueError("no such team or number of sequences")
        cdef int rehearsal = 0 if rehearsed_layer is None else rehearsed_layer + 1
        if rehearsed_layer is not None and not 0 <= rehearsed_layer <= self.model.description.trunk_layers:
            raise ValueError("no such layer")
        cdef int drafting = 0 if draft_head is None else draft_head + 1
        if draft_head is not None and (hidden or rehearsal or not 0 <= draft_head < self.model.draft_heads.size()):
            raise ValueError("no such draft head")
        if not rehearsal and self.model.description.panel_rows != self.isa.lanes:
            raise ValueError("a model laid out for another vector width can only be rehearsed")
        tokens.reserve(self.limits.tokens)  # the entries point into it
        sequences = tuple(sequences)
        for sequence in sequences:
            ids, position, wanted, tables = sequence[:4]
            s.count, s.position, s.outputs, s.tokens = len(ids), position, wanted, tokens.data() + tokens.size()
            if not 0 < s.count <= self.limits.tokens - <int>tokens.size() or not 0 <= s.outputs <= s.count:
                raise ValueError("too many or too few tokens for one step")
            if not 0 <= s.position <= self.limits.context - s.count:
                raise ValueError("a position lies outside the context")
            for index in range(s.count):
                token = ids[index]
                if not 0 <= token < self.model.vocabulary:
                    raise ValueError(f"token {token} is outside the vocabulary")
                tokens.push_back(token)
            for pool in range(PL_KV_POOLS):
                s.pages[pool] = self.checked_pages(pool, tables[pool], &s, drafting)
            s.state, s.new_state_count = pl_state(-1, s.position), rehearsal > 0  # a rehearsal counts one new state
            if self.state_bytes and not (rehearsal or drafting):
                self.add_states(sequence[4], &s, new_states)
            entries.push_back(s)
            outputs += s.outputs
        cdef size_t first_state = 0
        for index in range(0 if rehearsal else <int>entries.size()):
            entries[index].new_states = new_states.data() + first_state
            first_state += entries[index].new_state_count

        width = self.model.description.width if hidden else self.model.vocabulary
        stride = -(-width // 32) * 32
        logits = np.empty((max(outputs, 1), stride), np.float32)
        cdef float[:, ::1] view = logits
        cdef pl_batch batch = pl_batch(
            entries.data(), entries.size(), team, &view[0, 0], stride, self.timed, hidden and not rehearsal, drafting,
            rehearsal,
        )
        self.model.pool.claim()
        with nogil:
            done = self.isa.step(self.handle, &batch, &self.cancel.value)
        self.model.pool.busy = False
        return logits[:outputs, :width] if done else None

    def copy_page(self, int pool, int source, int target):
        self.check_page(pool, source)
        self.check_page(pool, target)
        self.model.pool.claim()
        with nogil:
            self.isa.copy_page(self.handle, pool, source, target)
        self.model.pool.busy = False

    def discard_page(self, int pool, int page):
        self.check_page(pool, page)
        self.model.pool.claim()
        self.isa.discard_page(self.handle, pool, page)
        self.model.pool.busy = False

    def read_page(self, int pool, int page, int first, int count):
        self.check_page(pool, page)
        saved = bytearray(count * self.saved_bytes(pool))
        self.transfer(pool, page, first, count, saved, False)
        return saved

    def write_page(self, int pool, int page, int first, int count, saved):
        self.check_page(pool, page)
        self.transfer(pool, page, first, count, saved, True)

    cdef saved_bytes(self, int pool):
        return self.sizes.position_bytes[pool] + self.sizes.hidden_bytes[pool]

    cdef transfer(self, int pool, int page, int first, int count, const uint8_t[::1] saved, bint restore):
        if not (0 <= first and 0 < count <= PL_PAGE_TOKENS - first):
            raise ValueError("the positions lie outside a page")
        if saved.shape[0] != count * self.saved_bytes(pool):
            raise ValueError("the bytes do not match the positions")
        cdef uint8_t* data = <uint8_t*>&saved[0]
        with nogil:  # it needs no workers and no scratch, so any thread may do it during a step
            self.isa.transfer(self.handle, pool, page, first, count, data, restore)

    def discard_state(self, int buffer):
        self.check_state(buffer)
        self.model.pool.claim()
        with nogil:
            self.isa.discard_state(self.handle, buffer)
        self.model.pool.busy = False

    def read_state(self, int buffer, int logged):
        saved = bytearray(self.state_bytes)
        self.transfer_state(buffer, logged, saved, False)
        return saved

    def write_state(self, int buffer, int logged, saved):
        self.transfer_state(buffer, logged, saved, True)

    cdef transfer_state(self, int buffer, int logged, const uint8_t[::1] saved, bint restore):
        self.check_state(buffer)
        if not (0 <= logged <= PL_STATE_LOG and 0 < saved.shape[0] == self.state_bytes):
            raise ValueError("the bytes do not match a state")
        cdef uint8_t* data = <uint8_t*>&saved[0]
        with nogil:
            self.isa.transfer_state(self.handle, buffer, logged, data, restore)

    @property
    def progress(self):
        return self.isa.progress(self.handle)

    def tallies(self):
        cdef pl_tally* t
        result = np.empty((self.model.pool.size, PL_PHASES, len(TALLIES)), np.int64)
        self.model.pool.claim()
        for worker in range(self.model.pool.size):
            for phase in range(PL_PHASES):
                t = self.isa.tallies(self.handle, worker) + <int>phase
                result[worker, phase] = t.busy_ns, t.wait_ns, t.bytes, t.operations, t.barriers, t.cost
        self.model.pool.busy = False
        return result
