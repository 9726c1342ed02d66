// The link to remote ranks: all that ll_ep asks of NVSHMEM on the device, through its public calls.
// Only *.nvshmem.cu includes it.
#pragma once

// These come first, to be spared the macro below.
#include <cooperative_groups.h>
#include <cuda_awbarrier_primitives.h>

#include "comm/region.h"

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

namespace ll_ep {

// Addresses are this rank's, in the symmetric heap, and name the same place on the peer.
// A put changes its word once its own bytes have landed, and orders nothing else.
// Each thread's fence puts its part of the source ahead of the NIC's reads.
class NvshmemLink {
 public:
  static constexpr bool kExists = true;

  int rank;

  __device__ __forceinline__ explicit NvshmemLink(const Region& region)
      : rank(region.rank), pes_(region.topology().pes) {}

  // A whole block calls it. The source must stay as it is until the peer is known to have it.
  __device__ __forceinline__ void block_start_put(int peer, void* target, const void* source, size_t bytes,
                                                  uint64_t* counter, uint64_t amount) const {
    __threadfence();
    nvshmemx_putmem_signal_nbi_block(target, source, bytes, as_word(counter), amount, NVSHMEM_SIGNAL_ADD,
                                     pes_[peer]);
  }

  // Returns when the source may be written again. That needs the network, but no step by the peer.
  __device__ __forceinline__ void block_put(int peer, void* target, const void* source, size_t bytes,
                                            uint64_t* counter, uint64_t amount) const {
    __threadfence();
    nvshmemx_putmem_signal_block(target, source, bytes, as_word(counter), amount, NVSHMEM_SIGNAL_ADD,
                                 pes_[peer]);
  }

  // A whole warp calls it.
  __device__ __forceinline__ void warp_start_put_and_set(int peer, void* target, const void* source,
                                                         size_t bytes, uint64_t* word, uint64_t value) const {
    __threadfence();
    nvshmemx_putmem_signal_nbi_warp(target, source, bytes, as_word(word), value, NVSHMEM_SIGNAL_SET,
                                    pes_[peer]);
  }

  // One thread calls the rest.
  template <typename T>
  __device__ __forceinline__ void start_put(int peer, T* target, const T* source, uint64_t* counter,
                                            uint64_t amount) const {
    __threadfence();
    nvshmem_putmem_signal_nbi(target, source, sizeof(T), as_word(counter), amount, NVSHMEM_SIGNAL_ADD,
                              pes_[peer]);
  }

  // Two signals to one word may land in either order.
  __device__ __forceinline__ void set(int peer, uint64_t* word, uint64_t value) const {
    nvshmemx_signal_op(as_word(word), value, NVSHMEM_SIGNAL_SET, pes_[peer]);
  }

  __device__ __forceinline__ void add(int peer, uint64_t* word, uint64_t amount) const {
    nvshmemx_signal_op(as_word(word), amount, NVSHMEM_SIGNAL_ADD, pes_[peer]);
  }

  // When these hold, the bytes that the word stands for may be read. A plain load does not promise that.
  __device__ __forceinline__ bool equals(uint64_t* word, uint64_t value) const {
    return nvshmem_uint64_test(as_word(word), NVSHMEM_CMP_EQ, value);
  }

  __device__ __forceinline__ bool has_reached(uint64_t* word, uint64_t value) const {
    return nvshmem_uint64_test(as_word(word), NVSHMEM_CMP_GE, value);
  }

 private:
  __device__ __forceinline__ static LibraryWord* as_word(uint64_t* word) {
    return reinterpret_cast<LibraryWord*>(word);
  }

  const int16_t* pes_;
};

}  // namespace ll_ep
