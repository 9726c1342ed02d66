// The PTX instructions that CUDA C++ has no spelling for.
#pragma once

#include "common/portable.h"

namespace ll_ep::ptx {

#if __CUDA_ARCH__ >= 900
constexpr bool kIsHopperOrLater = true;
#else
constexpr bool kIsHopperOrLater = false;
#endif

__device__ __forceinline__ Words<uint32_t> load_acquire(const Words<uint32_t>* source) {
  Words<uint32_t> v;
  asm volatile("ld.acquire.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "l"(source)
               : "memory");
  return v;
}

__device__ __forceinline__ Words<uint64_t> load_acquire(const Words<uint64_t>* source) {
  Words<uint64_t> v;
  asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(v.word[0]), "=l"(v.word[1])
               : "l"(source)
               : "memory");
  return v;
}

__device__ __forceinline__ uint64_t load_acquire(const uint64_t* source) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(source) : "memory");
  return value;
}

__device__ __forceinline__ Words<uint64_t> load_relaxed(const Words<uint64_t>* source) {
  Words<uint64_t> v;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(v.word[0]), "=l"(v.word[1])
               : "l"(source)
               : "memory");
  return v;
}

__device__ __forceinline__ void store_relaxed(Words<uint64_t>* target, Words<uint64_t> v) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(target), "l"(v.word[0]), "l"(v.word[1])
               : "memory");
}

__device__ __forceinline__ void store_relaxed(uint32_t* target, uint32_t value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(target), "r"(value) : "memory");
}

__device__ __forceinline__ uint64_t load_relaxed(const uint64_t* source) {
  uint64_t value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(source) : "memory");
  return value;
}

__device__ __forceinline__ void store_relaxed(uint64_t* target, uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(target), "l"(value) : "memory");
}

__device__ __forceinline__ void clear_if_equal(uint64_t* target, uint64_t value) {
  asm volatile("atom.relaxed.sys.global.cas.b64 %0, [%1], %0, 0;" : "+l"(value) : "l"(target) : "memory");
}

// For words that other blocks of the same kernel may be writing.
__device__ __forceinline__ uint64_t load_between_blocks(const uint64_t* source) {
  uint64_t value;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(source) : "memory");
  return value;
}

__device__ __forceinline__ uint32_t load_between_blocks(const uint32_t* source) {
  uint32_t value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(source) : "memory");
  return value;
}

// Pairs with fence_between_blocks().
__device__ __forceinline__ Words<uint64_t> acquire_between_blocks(const Words<uint64_t>* source) {
  Words<uint64_t> v;
  asm volatile("ld.acquire.gpu.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(v.word[0]), "=l"(v.word[1])
               : "l"(source)
               : "memory");
  return v;
}

__device__ __forceinline__ void fence_between_blocks() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Returns how many blocks have come before. The last to come sees all that the others did before they came.
__device__ __forceinline__ uint32_t count_arrival(uint32_t* counter) {
  uint32_t earlier;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(earlier) : "l"(counter) : "memory");
  return earlier;
}

// Pairs with the release by which another kernel on this GPU publishes its results.
__device__ __forceinline__ uint32_t acquire_between_kernels(const uint32_t* source) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(source) : "memory");
  return value;
}

// Lighter than __threadfence_system(), which is sequentially consistent.
__device__ __forceinline__ void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// The half of fence_system() that a sender needs, where the toolkit and the GPU have it.
__device__ __forceinline__ void fence_release_system() {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sys;" ::: "memory");
#else
  fence_system();
#endif
}

__device__ __forceinline__ void add_between_blocks(uint64_t* target, uint64_t amount) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(target), "l"(amount) : "memory");
}

__device__ __forceinline__ void add_between_blocks(int* target, int amount) {
  asm volatile("red.relaxed.gpu.global.add.s32 [%0], %1;" ::"l"(target), "r"(amount) : "memory");
}

// For data that is read once. Not `.nc`: peers write it while the kernel runs.
__device__ __forceinline__ uint4 load_streaming(const uint4* source) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(source)
               : "memory");
  return v;
}

__device__ __forceinline__ uint2 load_streaming(const uint2* source) {
  uint2 v;
  asm volatile("ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
               : "=r"(v.x), "=r"(v.y)
               : "l"(source)
               : "memory");
  return v;
}

__device__ __forceinline__ uint32_t load_streaming(const uint32_t* source) {
  uint32_t value;
  asm volatile("ld.global.L1::no_allocate.u32 %0, [%1];" : "=r"(value) : "l"(source) : "memory");
  return value;
}

// As __syncthreads_and(), for warps that come to it from different places in the code.
__device__ __forceinline__ bool all_at_barrier(bool vote) {
  uint32_t all = vote;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; barrier.red.and.pred p, 0, p; selp.u32 %0, 1, 0, p;}"
               : "+r"(all)
               :
               : "memory");
  return all;
}

// As __syncthreads(), among the block's first threads. The others may meanwhile wait at that one.
__device__ __forceinline__ void sync_first_threads(int threads) {
  asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory");
}

// Hides how an address was made, so that the compiler keeps it instead of making it again at each use.
template <typename T>
__device__ __forceinline__ T* pinned(T* address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// Hides where a value came from, so that the compiler joins no branch on it with an earlier one.
__device__ __forceinline__ int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ __forceinline__ uint64_t wall_clock_ns() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Brings a kernel's parameters into the constant caches. It waits for them, so a warp that is idle does it.
// threadIdx.y is zero, which the compiler cannot know, so it keeps the loads. On sm_80 it would cause spills.
template <typename Params>
__device__ __forceinline__ void fetch_parameters(const Params& params) {
#if __CUDA_ARCH__ >= 900
  constexpr int kWords = sizeof(Params) / sizeof(uint32_t), kLineWords = 16;
  const uint32_t* words = reinterpret_cast<const uint32_t*>(&params);
  uint32_t any = 0;
#pragma unroll
  for (int i = 0; i < kWords + kLineWords - 1; i += kLineWords) any |= words[min(i, kWords - 1)];
  // Never reached. A sleep or a trap here would keep ptxas from using uniform registers in the whole kernel.
  if (any & threadIdx.y) asm volatile("pmevent 0;");
#endif
}

// Programmatic dependent launch overlaps a kernel's start with its predecessor. This waits until that one
// is complete, so that stream order holds as usual.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called this or ended, the next kernel's blocks may take their SMs.
__device__ __forceinline__ void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void follow_previous_kernel() {
  wait_for_previous_kernel();
  admit_next_kernel();
}

}  // namespace ll_ep::ptx
