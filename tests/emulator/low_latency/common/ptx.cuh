// The model of csrc/common/ptx.cuh.
#pragma once

#include "memory_model.h"

namespace ll_ep::ptx {

inline void fence_release_system() { happens_before::release_fence(Scope::kSystem); }

constexpr bool kIsHopperOrLater = true;

inline void clear_if_equal(uint64_t* target, uint64_t value) {
  update(target, [=](uint64_t old) { return old == value ? 0 : old; });
}

STRONG inline uint32_t count_arrival(uint32_t* counter) {
  const uint32_t earlier = acquire_between_blocks(counter);
  happens_before::releasing_write(counter, sizeof(uint32_t), Scope::kGpu);
  *counter = earlier + 1;
  return earlier;
}

template <typename T>
T load_streaming(const T* source) {
  return *source;
}
template <typename T>
T* pinned(T* address) {
  return address;
}
inline bool all_at_barrier(bool vote) { return __syncthreads_and(vote); }
inline void sync_first_threads(int threads) {
  gpu::meet(gpu::warp->block->first_threads, threads, threadIdx.x, 0, true);
}
inline int opaque(int value) { return value; }

// A kernel starts only once the one before it has ended.
inline void wait_for_previous_kernel() {}
inline void admit_next_kernel() {}
inline void follow_previous_kernel() {}
template <typename Params>
void fetch_parameters(const Params&) {}

}  // namespace ll_ep::ptx
