// What headers that compile for both the host and the device share.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define LL_EP_PORTABLE __host__ __device__ __forceinline__
#else
#define LL_EP_PORTABLE inline
#endif

#define LL_EP_UNLIKELY(condition) __builtin_expect(!!(condition), 0)

namespace ll_ep {

constexpr int kWarpSize = 32;
constexpr int kMaxThreads = 1024;
constexpr int kMaxRanks = 256;
constexpr int kMaxExperts = 4096;

// Moved by one instruction, but atomic only word by word.
template <typename Word>
struct alignas(16) Words {
  static constexpr int kCount = 16 / sizeof(Word);
  Word word[kCount];
};

LL_EP_PORTABLE constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }

}  // namespace ll_ep
