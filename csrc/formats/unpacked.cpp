// The micro-kernels for unpacked blocks of 256, which all such types share.
#include "formats/define.h"

namespace pl::PL_ISA {
namespace {

// Beyond 4 bits, only sums of 16 bits care how large the quants are. With those, no type has 5-bit or signed quants in
// groups of 16, so their places get kernels that exist anyway.
template <int Group, int Max>
constexpr int kServedBy = Max > 15 && !kSumsInShorts                     ? kSigned
                          : Group == 16 && (Max == 31 || Max == kSigned) ? 127
                                                                         : Max;

template <int Group, int Limit>
constexpr UnpackedKernels kFor = kUnpackedKernels<Block256<Group, kServedBy<Group, kQuantLimits[Limit]>>>;

}  // namespace

const UnpackedKernels kBlock256Kernels[2][std::size(kQuantLimits)] = {
    {kFor<16, 0>, kFor<16, 1>, kFor<16, 2>, kFor<16, 3>, kFor<16, 4>},
    {kFor<32, 0>, kFor<32, 1>, kFor<32, 2>, kFor<32, 3>, kFor<32, 4>}};

}  // namespace pl::PL_ISA
