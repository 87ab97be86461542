// Single passes over arrays, for work that is done for every generated token. They need only 128-bit vectors.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>

namespace pl::scans {

constexpr int kBlock = 32;

// Whether `test` holds for any of kBlock values. It is given vectors.
template <class T, class Test>
inline bool any_in_block(const T* values, Test test) {
  typedef T Vector __attribute__((vector_size(16)));
  Vector part;
  decltype(test(part)) found = {};
  _Pragma("GCC unroll 16") for (size_t i = 0; i < kBlock * sizeof(T) / 16; i++) {
    memcpy(&part, values + i * 16 / sizeof(T), 16);
    found |= test(part);
  }
  uint64_t halves[2];
  memcpy(halves, &found, 16);
  return halves[0] | halves[1];
}

template <class T>
bool all_finite(const T* values, int64_t size) {
  int64_t i = 0;
  for (; i + kBlock <= size; i += kBlock) {
    // The logits were written by other cores, and have mostly left their caches.
    for (size_t line = 0; line < kBlock * sizeof(T); line += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(values + i) + 4096 + line, 0, 2);
    }
    if (any_in_block(values + i, [](auto v) { return v - v != 0; })) return false;
  }
  return std::all_of(values + i, values + size, [](T value) { return std::isfinite(value); });
}

// The indices of the `count` highest values: highest first, and the lower index first among equals.
template <class T>
void rank(const T* values, int64_t size, int64_t* best, int64_t count) {
  // NaN has no place in an order, and the heap stays within its bounds whatever this answers.
  const auto better = [&](int64_t a, int64_t b) { return values[a] > values[b] || (values[a] == values[b] && a < b); };
  int64_t* const end = best + count;
  std::iota(best, end, 0);
  std::make_heap(best, end, better);
  for (int64_t i = count; i < size;) {
    const T floor = values[*best];
    while (i + kBlock <= size && !any_in_block(values + i, [&](auto v) { return v > floor; })) i += kBlock;
    for (const int64_t stop = std::min(size, i + kBlock); i < stop; i++) {
      if (!(values[i] > values[*best])) continue;
      std::pop_heap(best, end, better);
      end[-1] = i;
      std::push_heap(best, end, better);
    }
  }
  std::sort_heap(best, end, better);
}

// top-k, top-p and min-p in turn. Leaves the survivors' indices in `best`, ascending, and returns their number.
inline int64_t cut(const float* logits, int64_t size, int64_t* best, int64_t top_k, double top_p, double min_p) {
  rank(logits, size, best, top_k);
  const auto weight = [&](int64_t place) { return std::exp(logits[best[place]] - logits[*best]); };
  double total = 0, reached = 1;
  for (int64_t place = 0; place < top_k; place++) total += weight(place);
  int64_t count = 1;
  while (count < top_k && (top_p >= 1 || reached < top_p * total) && weight(count) >= min_p) reached += weight(count++);
  std::sort(best, best + count);
  return count;
}

// The index on which a number in [0, 1) falls, along the running sum of the probabilities; -1 if all are banned.
inline int64_t draw(const float* logits, int64_t size, double uniform) {
  const float peak = *std::max_element(logits, logits + size);
  double total = 0, reached = 0;
  for (int64_t i = 0; i < size; i++) total += std::exp(logits[i] - peak);
  for (int64_t i = 0; i < size; i++) {
    if ((reached += std::exp(logits[i] - peak)) > uniform * total) return i;
  }
  return -1;
}

struct Recurrence {
  int64_t end, length;
};

// The latest of the longest earlier occurrences of the text's ending, counting no further than `longest` tokens.
inline Recurrence find_ending(const int32_t* text, int64_t size, int64_t longest) {
  Recurrence found = {0, 0};
  const int32_t last = text[size - 1];
  for (int64_t end = size - 1; end > 0 && found.length < longest;) {
    while (end > kBlock && !any_in_block(text + end - kBlock, [&](auto v) { return v == last; })) end -= kBlock;
    for (const int64_t stop = std::max<int64_t>(0, end - kBlock); end > stop; end--) {
      int64_t length = 0;
      while (length < std::min(longest, end) && text[end - 1 - length] == text[size - 1 - length]) length++;
      if (length > found.length) found = {end, length};
    }
  }
  return found;
}

}  // namespace pl::scans
