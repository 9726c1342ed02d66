// Which rows come back for a token of a compact dispatch. Its sender and its receivers work that out alike.
#pragma once

#include "common/warp.cuh"
#include "internode_ll/parameters.h"

namespace ll_ep::internode_ll {

// Lane k holds choice k. A rank's row, or an expert's, counts as that of its last choice, which puts a
// combine's terms in the order of DeepEP V2.
struct Answer {
  bool comes_back;
  uint32_t earlier = 0;  // The token's other rows from the same rank that come before it.
  uint32_t return_row;

  // `same_rank` has the choices whose expert is on the rank of this one's, and lacks this one if it has none.
  __device__ __forceinline__ Answer(const Window& window, const Shape& shape, uint32_t token, int expert,
                                    unsigned same_rank)
      : comes_back(same_rank >> lane_index() == 1) {
    if (shape.returns_per_expert) {
      comes_back = (same_rank & __match_any_sync(kAllLanes, expert)) >> lane_index() == 1;
      earlier = __popc(__ballot_sync(kAllLanes, comes_back) & same_rank & lanes_below());
    }
    return_row =
        window.return_row(token * shape.topk.value + lane_index(), token * shape.most_answers() + earlier);
  }
};

}  // namespace ll_ep::internode_ll
