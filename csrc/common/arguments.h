// Callers' tensors, as kernels read them.
#pragma once

#include "common/portable.h"

namespace ll_ep {

// An id as loaded. Looking at it waits for the load, so that is left until it is needed.
struct RawId {
  int low = -1;
  int high = -1;
};

// topk_idx, as int32 or int64.
struct Ids {
  static constexpr int kInvalid = -2;

  const int* words;
  uint32_t wide;

  LL_EP_PORTABLE RawId load(uint32_t index) const {
    return {words[index << wide], words[(index << wide) + wide]};
  }
  LL_EP_PORTABLE int narrow(RawId id) const { return wide && id.high != id.low >> 31 ? kInvalid : id.low; }
  LL_EP_PORTABLE int64_t whole(RawId id) const {
    return wide ? int64_t{id.high} * (int64_t{1} << 32) + static_cast<uint32_t>(id.low) : id.low;
  }
};

// An optional statistics tensor.
template <typename T>
struct Counters {
  T* data;
  int64_t stride;

  LL_EP_PORTABLE void add(int index, T amount) const {
    if (data) data[index * stride] += amount;
  }
};

}  // namespace ll_ep
