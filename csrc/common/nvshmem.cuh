// All that ll_ep asks of NVSHMEM on the device, through its public calls. Only *.nvshmem.cu includes it.
// Addresses are this rank's, in the symmetric heap, and name the same place on the PE.
#pragma once

// These come first, to be spared the macro below.
#include <cooperative_groups.h>
#include <cuda_awbarrier_primitives.h>

#include "common/portable.h"

// NVSHMEM's library has uint64_t as unsigned long, and NVRTC as long long, which would not link.
using LibraryWord = unsigned long;
namespace cuda::std {
using ::LibraryWord;
}
#define uint64_t LibraryWord
// Not nvshmem.h: NVRTC cannot compile its collectives in NVSHMEM 3.4.
#include <device/nvshmem_defines.h>
#include <device/nvshmemx_defines.h>
#undef uint64_t

namespace ll_ep::nvshmem {

__device__ __forceinline__ LibraryWord* as_word(uint64_t* word) {
  return reinterpret_cast<LibraryWord*>(word);
}

// A whole block, or warp, calls these after it has written `source`. They add `amount` to the counter
// once their own bytes have landed, and order nothing else.
// Each thread's fence puts its part of the source ahead of the NIC's reads.

// The source must stay as it is until the PE is known to have it.
__device__ __forceinline__ void block_start_put(void* target, const void* source, size_t bytes,
                                                uint64_t* counter, uint64_t amount, int pe) {
  __threadfence();
  nvshmemx_putmem_signal_nbi_block(target, source, bytes, as_word(counter), amount, NVSHMEM_SIGNAL_ADD, pe);
}

// This one sets the word.
__device__ __forceinline__ void warp_start_put_and_set(void* target, const void* source, size_t bytes,
                                                       uint64_t* word, uint64_t value, int pe) {
  __threadfence();
  nvshmemx_putmem_signal_nbi_warp(target, source, bytes, as_word(word), value, NVSHMEM_SIGNAL_SET, pe);
}

// Returns when the source may be written again. That needs the network, but no step by the PE.
__device__ __forceinline__ void block_put(void* target, const void* source, size_t bytes, uint64_t* counter,
                                          uint64_t amount, int pe) {
  __threadfence();
  nvshmemx_putmem_signal_block(target, source, bytes, as_word(counter), amount, NVSHMEM_SIGNAL_ADD, pe);
}

// One thread calls the rest.

__device__ __forceinline__ void start_put(void* target, const void* source, size_t bytes, uint64_t* counter,
                                          uint64_t amount, int pe) {
  __threadfence();
  nvshmem_putmem_signal_nbi(target, source, bytes, as_word(counter), amount, NVSHMEM_SIGNAL_ADD, pe);
}

// Two signals to one word may land in either order.
__device__ __forceinline__ void add(uint64_t* counter, uint64_t amount, int pe) {
  nvshmemx_signal_op(as_word(counter), amount, NVSHMEM_SIGNAL_ADD, pe);
}

__device__ __forceinline__ void set(uint64_t* word, uint64_t value, int pe) {
  nvshmemx_signal_op(as_word(word), value, NVSHMEM_SIGNAL_SET, pe);
}

// When these hold, the bytes that the counter stands for may be read. A plain load does not promise that.
__device__ __forceinline__ bool equals(uint64_t* counter, uint64_t value) {
  return nvshmem_uint64_test(as_word(counter), NVSHMEM_CMP_EQ, value);
}

__device__ __forceinline__ bool has_reached(uint64_t* counter, uint64_t value) {
  return nvshmem_uint64_test(as_word(counter), NVSHMEM_CMP_GE, value);
}

}  // namespace ll_ep::nvshmem
