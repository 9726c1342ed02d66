// Enough of CUDA to run both modes' kernels on the host. Each thread is a fiber, and a seeded scheduler
// picks the warp that runs next. Each mode's folder has that scheduler.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <type_traits>
#include <vector>

#define __device__
#define __forceinline__ inline
#define __CUDA_ARCH__ 900

struct alignas(8) uint2 {
  uint32_t x, y;
};
struct uint4 {
  uint32_t x, y, z, w;
};
struct float2 {
  float x, y;
};
struct Index {
  unsigned x, y;
};
inline Index threadIdx, blockIdx, blockDim, gridDim;

namespace gpu {

constexpr int kLanes = 32;

inline std::mt19937 random;
inline uint64_t clock_ns;  // Each scheduler says when it ticks.
inline int edit;           // The edit of the source that is in force, or 0. See edits.py.

// Threads wait here for each other, and each brings a value.
struct Meeting {
  int arrived = 0;
  unsigned round = 0;
  std::vector<uint64_t> values[2];
};

struct Fiber {
  static constexpr size_t kStackBytes = 32 << 10;

  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  jmp_buf place;
  bool has_started = false, has_ended = false;
};

struct Block {
  int rank, index, blocks, threads;
  std::function<void(char*)> kernel;
  std::vector<uint4> shared;
  Meeting meeting, first_threads;
  int roles = 1;  // The grid's height. `index` and `blocks` count all its rows.
};

struct Warp {
  std::shared_ptr<Block> block;
  int index;
  int slowness;
  Fiber lanes[kLanes];
  Meeting meeting;
  int live_lanes = kLanes;
  int store_group = 0;
};

inline Warp* warp;
inline Fiber* fiber;
inline jmp_buf scheduler;

// Unlike swapcontext(), this makes no system call.
inline void yield() {
  if (!_setjmp(fiber->place)) _longjmp(scheduler, 1);
}

inline void fiber_main() {
  warp->block->kernel(reinterpret_cast<char*>(warp->block->shared.data()));
  fiber->has_ended = true;
  --warp->live_lanes;
  yield();
}

inline void resume_fiber() {
  if (_setjmp(scheduler)) return;
  if (fiber->has_started) _longjmp(fiber->place, 1);
  fiber->has_started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber->stack.get(), 0, Fiber::kStackBytes};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

// Each lane runs alone until it has to wait, so one that relies on another without a __syncwarp() shows.
inline void run_turn(Warp& chosen) {
  warp = &chosen;
  const Block& block = *warp->block;
  gridDim = {unsigned(block.blocks / block.roles), unsigned(block.roles)};
  blockIdx = {block.index % gridDim.x, block.index / gridDim.x}, blockDim.x = block.threads;
  const int shuffle = random() % kLanes;
  for (int i = 0; i < kLanes; ++i) {
    threadIdx.x = warp->index * kLanes + (i ^ shuffle);
    fiber = &warp->lanes[i ^ shuffle];
    if (!fiber->has_ended) resume_fiber();
  }
}

// Told of each barrier that orders memory, once all its threads are there. Votes and shuffles order none.
inline void (*on_barrier)(int first_thread, int threads) = [](int, int) {};

inline const std::vector<uint64_t>& meet(Meeting& meeting, int size, int index, uint64_t value,
                                         bool is_barrier = false) {
  const unsigned round = meeting.round;
  std::vector<uint64_t>& values = meeting.values[round % 2];
  values.resize(size);
  values[index] = value;
  if (++meeting.arrived == size) {
    if (is_barrier) on_barrier(threadIdx.x - index, size);
    meeting.arrived = 0, ++meeting.round;
  }
  while (meeting.round == round) yield();
  return values;
}

inline int lane() { return threadIdx.x % kLanes; }
inline const std::vector<uint64_t>& meet_warp(uint64_t value) {
  return meet(warp->meeting, kLanes, lane(), value);
}

inline bool any_in_block(bool vote, bool is_barrier) {
  const auto& votes = meet(warp->block->meeting, blockDim.x, threadIdx.x, vote, is_barrier);
  return std::count(votes.begin(), votes.end(), 1);
}

template <typename To, typename From>
To bits_as(From from) {
  To to{};
  std::memcpy(&to, &from, std::min(sizeof(To), sizeof(From)));
  return to;
}

inline unsigned lanes_with(const std::vector<uint64_t>& values, uint64_t value) {
  unsigned lanes = 0;
  for (int i = 0; i < kLanes; ++i) lanes |= unsigned{values[i] == value} << i;
  return lanes;
}

}  // namespace gpu

// Unlike std's, CUDA's take mixed types.
template <typename A, typename B, typename Both = std::common_type_t<A, B>>
Both min(A a, B b) {
  return std::min<Both>(a, b);
}
template <typename A, typename B, typename Both = std::common_type_t<A, B>>
Both max(A a, B b) {
  return std::max<Both>(a, b);
}

inline void __syncwarp() { gpu::meet(gpu::warp->meeting, gpu::kLanes, gpu::lane(), 0, true); }
inline unsigned __ballot_sync(unsigned, bool vote) { return gpu::lanes_with(gpu::meet_warp(vote), 1); }
inline bool __any_sync(unsigned all, bool vote) { return __ballot_sync(all, vote); }
inline bool __all_sync(unsigned all, bool vote) { return !__ballot_sync(all, !vote); }
inline unsigned __match_any_sync(unsigned, int value) {
  return gpu::lanes_with(gpu::meet_warp(value), value);
}

template <typename T>
T __shfl_sync(unsigned, T value, int lane) {
  return gpu::bits_as<T>(gpu::meet_warp(gpu::bits_as<uint64_t>(value))[lane & (gpu::kLanes - 1)]);
}
inline int __shfl_up_sync(unsigned all, int value, int distance) {
  return __shfl_sync(all, value, gpu::lane() < distance ? gpu::lane() : gpu::lane() - distance);
}

template <typename T>
T __shfl_xor_sync(unsigned all, T value, int distance) {
  return __shfl_sync(all, value, gpu::lane() ^ distance);
}
template <typename T>
T __reduce_add_sync(unsigned, T value) {
  const auto& values = gpu::meet_warp(value);
  return std::accumulate(values.begin(), values.end(), uint64_t{0});
}
inline unsigned __reduce_min_sync(unsigned, unsigned value) {
  const auto& values = gpu::meet_warp(value);
  return *std::min_element(values.begin(), values.end());
}

inline unsigned __reduce_max_sync(unsigned all, unsigned value) { return ~__reduce_min_sync(all, ~value); }
inline unsigned __reduce_or_sync(unsigned, unsigned value) {
  const auto& values = gpu::meet_warp(value);
  return std::accumulate(values.begin(), values.end(), uint64_t{0}, std::bit_or<>());
}

inline bool __syncthreads_or(bool vote) { return gpu::any_in_block(vote, true); }
inline bool __syncthreads_and(bool vote) { return !__syncthreads_or(!vote); }
inline void __syncthreads() { __syncthreads_or(false); }

inline void __nanosleep(unsigned) { gpu::yield(); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline uint32_t __funnelshift_lc(uint32_t low, uint32_t high, unsigned shift) {
  return (uint64_t{high} << 32 | low) << std::min(shift, 32u) >> 32;
}
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __uint_as_float(uint32_t bits) { return gpu::bits_as<float>(bits); }
inline uint32_t __float_as_uint(float value) { return gpu::bits_as<uint32_t>(value); }
