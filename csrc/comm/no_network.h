#pragma once

#include "comm/region.h"

namespace ll_ep {

// In place of NvshmemLink, in the kernels of a region whose peers are all on this node. Nothing calls it.
struct NoNetwork {
  static constexpr bool kExists = false;

  int rank;

  LL_EP_PORTABLE explicit NoNetwork(const Region& region) : rank(region.rank) {}

  LL_EP_PORTABLE void set(int, uint64_t*, uint64_t) const {}
  LL_EP_PORTABLE void add(int, uint64_t*, uint64_t) const {}
  LL_EP_PORTABLE bool equals(uint64_t*, uint64_t) const { return false; }
  LL_EP_PORTABLE bool has_reached(uint64_t*, uint64_t) const { return false; }
};

}  // namespace ll_ep
