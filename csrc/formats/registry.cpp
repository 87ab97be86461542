#include "formats/format.h"

namespace pl::PL_ISA {

extern const Format kF32, kF16, kBF16, kQ4_0, kQ4_1, kQ5_0, kQ5_1, kQ8_0, kQ2_K, kQ3_K, kQ4_K, kQ5_K, kQ6_K, kIQ4_NL,
    kIQ4_XS, kMXFP4, kIQ3_S, kIQ3_XXS, kIQ2_S, kIQ2_XS, kIQ2_XXS, kIQ1_S, kIQ1_M;
// ik_llama.cpp's own.
extern const Format kQ6_0, kIQ2_K, kIQ3_K, kIQ4_K, kIQ5_K, kIQ6_K, kIQ2_KS, kIQ3_KS, kIQ4_KS, kIQ5_KS, kIQ4_KSS,
    kIQ2_KL, kIQ1_KT, kIQ2_KT, kIQ3_KT, kIQ4_KT, kIQ2_K_R4, kIQ3_K_R4, kIQ4_K_R4, kIQ5_K_R4, kIQ4_KS_R4, kIQ5_KS_R4,
    kIQ1_S_R4, kIQ1_M_R4;

const Format* find_format(int type) {
  static constexpr const Format* kAll[] = {
      &kF32,      &kQ4_K,     &kQ4_0,     &kQ8_0,      &kQ5_K,      &kQ6_K,     &kF16,     &kBF16,
      &kQ4_1,     &kQ5_0,     &kQ5_1,     &kQ2_K,      &kQ3_K,      &kIQ4_NL,   &kIQ4_XS,  &kMXFP4,
      &kIQ3_S,    &kIQ3_XXS,  &kIQ2_S,    &kIQ2_XS,    &kIQ2_XXS,   &kIQ1_S,    &kIQ1_M,   &kQ6_0,
      &kIQ2_K,    &kIQ3_K,    &kIQ4_K,    &kIQ5_K,     &kIQ6_K,     &kIQ2_KS,   &kIQ3_KS,  &kIQ4_KS,
      &kIQ5_KS,   &kIQ4_KSS,  &kIQ2_KL,   &kIQ1_KT,    &kIQ2_KT,    &kIQ3_KT,   &kIQ4_KT,  &kIQ2_K_R4,
      &kIQ3_K_R4, &kIQ4_K_R4, &kIQ5_K_R4, &kIQ4_KS_R4, &kIQ5_KS_R4, &kIQ1_S_R4, &kIQ1_M_R4};
  for (const Format* format : kAll) {
    if (format->type == type) return format;
  }
  return nullptr;
}

}  // namespace pl::PL_ISA
