// Which rows come back for a token of a compact dispatch. Its sender and its receivers work that out alike.
#pragma once

#include "common/warp.cuh"
#include "internode_ll/parameters.h"

namespace ll_ep::internode_ll {

// Lane k holds choice k. A rank's row, or an expert's, counts as that of its last choice, which puts a
// combine's terms in the order of DeepEP V2.
struct Answer {
  bool comes_back;
  uint32_t earlier;  // The token's other rows from the same rank that come before it.
  uint32_t return_row;

  // `peer` is the expert's rank, or -1.
  __device__ __forceinline__ Answer(const Window& window, const Shape& shape, uint32_t token, int expert,
                                    int peer) {
    const int topk = shape.topk.value;
    if (lane_index() >= topk) peer = -1;
    const unsigned same_peer = __match_any_sync(kAllLanes, peer);
    const unsigned same_row =
        same_peer & (shape.returns_per_expert ? __match_any_sync(kAllLanes, expert) : kAllLanes);
    comes_back = peer >= 0 && same_row >> lane_index() == 1;
    earlier = __popc(__ballot_sync(kAllLanes, comes_back) & same_peer & lanes_below());
    return_row = window.return_row(token * topk + lane_index(), token * shape.most_answers() + earlier);
  }
};

}  // namespace ll_ep::internode_ll
