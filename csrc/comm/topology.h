// How this rank reaches each other one.
#pragma once

#include "common/portable.h"

namespace ll_ep {

// Same-node ranks' regions lie a multiple of this apart, since memory is mapped in larger pages still.
constexpr int kStrideBytes = 1 << 16;

// From a place in our region to the same place in one peer's.
struct PeerOffset {
  int strides;

  template <typename T>
  LL_EP_PORTABLE T* from(T* ours) const {
    return reinterpret_cast<T*>(reinterpret_cast<char*>(ours) + int64_t{strides} * kStrideBytes);
  }

  // So that it can stand for the table, in a thread that deals with this peer alone.
  LL_EP_PORTABLE PeerOffset operator[](int) const { return *this; }
};

// A same-node peer's memory is mapped here. Any other is remote.
struct alignas(kLineBytes) Topology {
  PeerOffset offsets[kMaxRanks];  // Of the same-node peers.
  bool is_remote[kMaxRanks];
  int16_t pes[kMaxRanks];  // Each rank's number in the network's library, if the region has a network.
  int16_t remote_peers[kMaxRanks];
};

}  // namespace ll_ep
