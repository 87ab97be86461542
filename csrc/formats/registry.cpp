#include <initializer_list>

#include "formats/format.h"

namespace pl::PL_ISA {

extern const Format kF32, kF16, kBF16, kQ4_0, kQ4_1, kQ5_0, kQ5_1, kQ8_0, kQ4_K, kQ5_K, kQ6_K;

const Format* find_format(int type) {
  for (const Format* format : {&kF32, &kF16, &kBF16, &kQ4_0, &kQ4_1, &kQ5_0, &kQ5_1, &kQ8_0, &kQ4_K, &kQ5_K, &kQ6_K}) {
    if (format->type == type) return format;
  }
  return nullptr;
}

}  // namespace pl::PL_ISA
