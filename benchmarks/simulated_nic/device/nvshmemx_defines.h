// The same for NVSHMEM's extensions.
#pragma once

#include "device/nvshmem_defines.h"

namespace ll_ep::simulated {

inline __device__ void post_from_block(const Message& message, bool blocks) {
  __syncthreads();
  if (warp_index() == 0) post<kWarpSize>(message, blocks);
  __syncthreads();
}

}  // namespace ll_ep::simulated

inline __device__ void nvshmemx_signal_op(LibraryWord* word, uint64_t value, int operation, int pe) {
  nvshmem_putmem_signal_nbi(word, word, 0, word, value, operation, pe);
}

inline __device__ void nvshmemx_putmem_signal_nbi_warp(void* target, const void* source, size_t bytes,
                                                       LibraryWord* word, uint64_t value, int operation,
                                                       int pe) {
  __syncwarp();
  ll_ep::simulated::post<ll_ep::kWarpSize>({target, source, bytes, word, value, operation, pe}, false);
}

inline __device__ void nvshmemx_putmem_signal_nbi_block(void* target, const void* source, size_t bytes,
                                                        LibraryWord* word, uint64_t value, int operation,
                                                        int pe) {
  ll_ep::simulated::post_from_block({target, source, bytes, word, value, operation, pe}, false);
}

inline __device__ void nvshmemx_putmem_signal_block(void* target, const void* source, size_t bytes,
                                                    LibraryWord* word, uint64_t value, int operation,
                                                    int pe) {
  ll_ep::simulated::post_from_block({target, source, bytes, word, value, operation, pe}, true);
}
