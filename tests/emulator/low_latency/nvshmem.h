// The calls of NVSHMEM that csrc/comm/nvshmem_link.cuh makes, over the simulated NIC.
#pragma once

#include "memory_model.h"
#include "nic.h"

enum { NVSHMEM_SIGNAL_SET, NVSHMEM_SIGNAL_ADD };
enum { NVSHMEM_CMP_EQ, NVSHMEM_CMP_GE };

inline void __threadfence() { ll_ep::ptx::fence_between_blocks(); }

#define PUT_WITH_SIGNAL(name, threads, blocks)                                                            \
  inline void name(void* target, const void* source, size_t bytes, uint64_t* word, uint64_t value,        \
                   int operation, int pe) {                                                               \
    nic::put(threads, pe, target, source, bytes, {word, value, operation == NVSHMEM_SIGNAL_ADD}, blocks); \
  }

PUT_WITH_SIGNAL(nvshmem_putmem_signal_nbi, 1, false)
PUT_WITH_SIGNAL(nvshmemx_putmem_signal_nbi_warp, gpu::kLanes, false)
PUT_WITH_SIGNAL(nvshmemx_putmem_signal_nbi_block, blockDim.x, false)
PUT_WITH_SIGNAL(nvshmemx_putmem_signal_block, blockDim.x, true)

inline void nvshmemx_signal_op(uint64_t* word, uint64_t value, int operation, int pe) {
  nic::send(pe, {word, value, operation == NVSHMEM_SIGNAL_ADD});
}

// Only a test that succeeds orders anything.
inline bool nvshmem_uint64_test(uint64_t* word, int comparison, uint64_t value) {
  const uint64_t found = ll_ep::ptx::load_relaxed(word);
  const bool holds = comparison == NVSHMEM_CMP_EQ ? found == value : found >= value;
  if (holds) happens_before::strong_read(word, sizeof(uint64_t), happens_before::Scope::kSystem);
  return holds;
}
