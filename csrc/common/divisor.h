#pragma once

#include "common/portable.h"

namespace ll_ep {

// Division by a run-time value as a multiply and a shift: the GPU has no divide instruction, and
// several divisions stand between a kernel's start and its first load. Exact for 0 <= n < 2^31.
struct Divisor {
  int value;
  uint32_t multiplier;
  int shift;

  Divisor() = default;
  explicit Divisor(int divisor) : value(divisor), shift(31) {
    while ((int64_t{1} << (shift - 31)) < divisor) ++shift;
    multiplier = static_cast<uint32_t>(((uint64_t{1} << shift) + divisor - 1) / divisor);
  }

  LL_EP_PORTABLE int quotient(int n) const {
    return static_cast<int>(uint64_t{static_cast<uint32_t>(n)} * multiplier >> shift);
  }
  LL_EP_PORTABLE int remainder(int n) const { return n - quotient(n) * value; }
};

}  // namespace ll_ep
