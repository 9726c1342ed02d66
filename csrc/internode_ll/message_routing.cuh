// Writes what a dispatch owes one remote peer, and gives the rows that will come back consecutive places.
#pragma once

#include "common/block_sum.cuh"
#include "internode_ll/parameters.h"

namespace ll_ep::internode_ll {

__device__ __forceinline__ uint32_t first_return_row_of(const PutDispatch& params, int peer) {
  const Window& window = params.window;
  const Shape& shape = params.shape;
  if (window.writer_region) return 0;
  int earlier_rows = 0;
  for (int index = threadIdx.x; index < params.tokens * shape.topk.value; index += blockDim.x) {
    const int expert = params.handle.sent[index].expert;
    if (expert >= 0 && expert < shape.experts.first_of(peer))
      earlier_rows += window.topology().is_remote[shape.experts.rank_of(expert)];
  }
  // Past the rows that same-node peers may write.
  return params.tokens * shape.topk.value + block_sum(earlier_rows).total;
}

__device__ __forceinline__ void write_picks(const PutDispatch& params, int peer, int token, Pick* picks) {
  const Shape& shape = params.shape;
  for (int k = 0; k < shape.topk.value; ++k) {
    const uint32_t index = token * shape.topk.value + k;
    const int expert = params.ids.narrow(params.ids.load(index));
    const bool theirs = shape.experts.contains(expert) && shape.experts.rank_of(expert) == peer;
    picks[k] = {static_cast<int16_t>(theirs ? expert : -1), static_cast<uint16_t>(token),
                theirs ? params.weights[index] : 0.0f};
  }
}

// Of the choices that name the same expert as choice k, which is the first of them.
__device__ __forceinline__ float total_weight(const Pick* choices, int k, int topk) {
  float total = choices[k].weight;
  for (int later = k + 1; later < topk; ++later)
    if (choices[later].expert == choices[k].expert) total = __fadd_rn(total, choices[later].weight);
  return total;
}

// A bit for each of a token's choices that one of these ranks answers.
__device__ __forceinline__ unsigned choices_of(const PutDispatch& params, int token, int first_rank,
                                               int ranks) {
  const Shape& shape = params.shape;
  const int first_expert = shape.experts.first_of(first_rank);
  const unsigned experts = shape.experts.first_of(first_rank + ranks) - first_expert;
  const Sent* const sent = params.handle.sent + token * shape.topk.value;
  unsigned theirs = 0;
  if (token < params.tokens)
    for (int k = 0; k < shape.topk.value; ++k)
      theirs |= unsigned{static_cast<unsigned>(sent[k].expert - first_expert) < experts} << k;
  return theirs;
}

// The whole block calls it, and a thread takes a token. It calls `on_row(row, token)` for each row of the
// packed message, and returns the message header's `first_return_row`.
template <typename OnRow>
__device__ __forceinline__ uint32_t write_routing(const PutDispatch& params, int peer, char* routing,
                                                  OnRow on_row) {
  const Shape& shape = params.shape;
  const int topk = shape.topk.value;
  const int first_expert = shape.experts.first_of(peer);
  const unsigned experts = shape.experts.first_of(peer + 1) - first_expert;
  const uint32_t first_return_row = first_return_row_of(params, peer);
  int* const counts = reinterpret_cast<int*>(routing);
  if (!shape.is_token_major())
    for (unsigned expert = threadIdx.x; expert < experts; expert += blockDim.x) counts[expert] = 0;

  uint32_t entries = 0, rows = 0;
  for (int token = threadIdx.x; token - static_cast<int>(threadIdx.x) < params.tokens; token += blockDim.x) {
    unsigned theirs = choices_of(params, token, peer, 1);
    // Rows count in the high half, and entries in the low.
    const BlockSum sums = block_sum((theirs != 0) << 16 | __popc(theirs));
    const uint32_t row = rows + (sums.before >> 16);
    uint32_t position = entries + (sums.before & 0xffff);
    if (theirs) on_row(row, token);
    if (theirs && shape.is_token_major())
      write_picks(params, peer, token, reinterpret_cast<Pick*>(routing) + row * topk);
    for (uint16_t terms = __popc(theirs), place = 0; theirs; theirs &= theirs - 1, ++position, ++place) {
      const int k = __ffs(theirs) - 1;
      Sent& each = params.handle.sent[token * topk + k];
      each.return_row = first_return_row + position;
      if (shape.is_weighted) {
        each.return_row = place ? Sent::kSummed : first_return_row + row;
        shape.weighted_entry(routing, position).summand = {
            total_weight(params.handle.choices + token * topk, k, topk), terms, place};
      }
      if (!shape.is_token_major()) {
        shape.entry(routing, position) =
            Entry::for_remote(token, each.place, each.expert - first_expert, row);
        atomicAdd(&counts[each.expert - first_expert], 1);
      }
    }
    rows += sums.total >> 16;
    entries += sums.total & 0xffff;
  }
  return first_return_row;
}

}  // namespace ll_ep::internode_ll
