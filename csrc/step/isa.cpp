// This instruction set's entry in the C interface.
#include "step/decoder.h"
#include "step/probe.h"
#include "step/single_matmul.h"

#define PL_QUOTE(name) #name
#define PL_NAME(name) PL_QUOTE(name)

namespace pl::PL_ISA {
namespace {

Decoder& unwrap(pl_decoder* decoder) { return *reinterpret_cast<Decoder*>(decoder); }

int64_t panel_bytes(int type, int columns) {
  const Format* format = find_format(type);
  return format && columns % format->block_weights == 0 ? format->panel_bytes(columns) : 0;
}

int64_t file_bytes(int type, int rows, int columns) {
  const Format* format = find_format(type);
  return panel_bytes(type, columns) && rows % format->unit_rows == 0 ? rows * format->row_bytes(columns) : 0;
}

void measure(const pl_model* model, const pl_limits* limits, pl_sizes* sizes) {
  AttentionKinds kinds(*model, *limits, 1);
  KvCache(*model, *limits, kinds).measure(*sizes);
  sizes->state = StateStore(*model, *limits, kinds).buffer_bytes();

  SharedScratch shared;
  Arena shared_arena(nullptr);
  lay_out(*model, *limits, kinds, shared_arena, shared);
  kinds.lay_out_shared(shared_arena);
  sizes->shared_scratch = shared_arena.used();

  WorkerScratch worker;
  Arena worker_arena(nullptr);
  lay_out(*model, *limits, kinds, worker_arena, worker);
  kinds.lay_out_worker(worker_arena, 0);
  sizes->worker_scratch = worker_arena.used();
}

pl_decoder* create(pl_pool* pool, const pl_model* model, const pl_limits* limits) {
  auto decoder = std::make_unique<Decoder>(*pool, *model, *limits);
  return decoder->allocate() ? reinterpret_cast<pl_decoder*>(decoder.release()) : nullptr;
}

void destroy(pl_decoder* decoder) { delete &unwrap(decoder); }

int step(pl_decoder* decoder, const pl_batch* batch, const int32_t* cancel) {
  return unwrap(decoder).step(*batch, cancel);
}

void copy_page(pl_decoder* decoder, int pool, int from, int to) { unwrap(decoder).cache().copy_page(pool, from, to); }

void discard_page(pl_decoder* decoder, int pool, int page) { unwrap(decoder).cache().discard_page(pool, page); }

void transfer(pl_decoder* decoder, int pool, int page, int first, int count, uint8_t* saved, int restore) {
  unwrap(decoder).cache().transfer(pool, page, first, count, saved, restore);
}

void discard_state(pl_decoder* decoder, int buffer) { unwrap(decoder).states().discard(buffer); }

void transfer_state(pl_decoder* decoder, int buffer, int logged, uint8_t* saved, int restore) {
  unwrap(decoder).states().transfer(buffer, logged, saved, restore);
}

int64_t progress(pl_decoder* decoder) { return unwrap(decoder).progress(); }

pl_tally* tallies(pl_decoder* decoder, int worker) { return unwrap(decoder).tallies(worker); }

}  // namespace

extern const pl_isa kIsa = {
    PL_NAME(PL_ISA), kLanes,         panel_bytes, file_bytes, load_matrix,  measure,
    create,          destroy,        step,        copy_page,  discard_page, transfer,
    discard_state,   transfer_state, progress,    tallies,    probe,        single_matmul,
};

}  // namespace pl::PL_ISA
