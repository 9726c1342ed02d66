// Overwrites a result that cannot be right.
#pragma once

#include "common/portable.h"

namespace ll_ep {

// All ones are NaN in every float type that rows, scales and weights have, and -1 as an id.
constexpr uint32_t kNanBits = ~0u;

__device__ __forceinline__ float nan_weight() { return __uint_as_float(kNanBits); }

// `threads` share the job, and this one is number `thread` among them.
__device__ __forceinline__ void fill_with_nan(void* data, uint64_t words, uint32_t thread, uint32_t threads,
                                              uint32_t bits = kNanBits) {
#pragma unroll 1
  for (uint64_t word = thread; word < words; word += threads) static_cast<uint32_t*>(data)[word] = bits;
}

}  // namespace ll_ep
