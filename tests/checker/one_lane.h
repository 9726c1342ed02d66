// A warp of one lane, which is enough for one ring.
#pragma once

#include <algorithm>

#define __device__
#define __forceinline__ inline

inline constexpr struct {
  int x = 0;
} threadIdx, blockIdx, blockDim;

using std::min;

inline unsigned __ballot_sync(unsigned, bool vote) { return vote; }
inline unsigned __match_any_sync(unsigned, int) { return 1; }
inline int __shfl_sync(unsigned, int value, int) { return value; }
inline int __shfl_up_sync(unsigned, int value, int) { return value; }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
