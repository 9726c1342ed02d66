// Writes what a dispatch owes one remote peer, and gives the rows that will come back consecutive places.
#pragma once

#include "internode_ll/tally.cuh"
#include "internode_ll/wanted_tokens.cuh"

namespace ll_ep::internode_ll {

// Routing is a chain of short steps, so only a block's first warps do it. The rest can pack rows meanwhile.
struct RoutingWarps {
  static_assert(kPutWarps / 4 * kWarpSize <= Tally::kTileTokens);

  __device__ __forceinline__ static int count() { return ceil_div(warps_per_block(), 4); }
  __device__ __forceinline__ static int threads() { return count() * kWarpSize; }
  __device__ __forceinline__ static bool include_this_one() { return warp_index() < count(); }
  __device__ __forceinline__ static void sync() { ptx::sync_first_threads(threads()); }
  __device__ __forceinline__ static BlockSum sum(int value) {
    return block_sum(value, count(), [] { sync(); });
  }
};

// How many of all tokens' choices are for the ranks below this one. The routing warps call it.
__device__ __forceinline__ uint32_t choices_below(const PutDispatch& params, int rank) {
  const unsigned experts = params.shape.experts.first_of(rank);
  int count = 0;
#pragma unroll 8
  for (int choice = threadIdx.x; choice < params.tokens * params.shape.topk.value;
       choice += RoutingWarps::threads())
    count += static_cast<unsigned>(expert_of(params, choice)) < experts;
  return RoutingWarps::sum(count).total;
}

// Past the rows that same-node peers may write.
__device__ __forceinline__ uint32_t first_return_row_after(const PutDispatch& params,
                                                           uint32_t choices_below) {
  return params.wait.window.writer_region ? 0 : params.tokens * params.shape.topk.value + choices_below;
}

__device__ __forceinline__ MessageHeader message_header_of(const PutDispatch& params, Epoch epoch,
                                                           uint32_t entries, uint32_t first_return_row) {
  return {header_words(epoch, {params.shape.signature, entries}), first_return_row,
          __float_as_uint(params.global_scale ? *params.global_scale : 1.0f)};
}

__device__ __forceinline__ char* outbox_of(const PutDispatch& params, int remote_index) {
  return advance(params.outbox, remote_index * params.shape.rows_offset);
}

// The sizes of a dispatch's packed message.
struct MessageSizes {
  uint32_t entries;
  Lines routing, whole;

  __device__ __forceinline__ MessageSizes(const Shape& shape, uint32_t rows, uint32_t answered_choices)
      : entries(shape.is_token_major() ? rows : answered_choices),
        routing(entries ? shape.packed_rows_offset(entries) : 0),
        whole(routing + rows * shape.row_size) {}
};

// A thread takes a token. It also fills the handle's `sent` for this peer's choices, which the send skips.
class MessageRouting {
 public:
  __device__ __forceinline__ MessageRouting(const PutDispatch& params, int peer, uint32_t first_return_row,
                                            char* routing)
      : params_(params),
        shape_(params.shape),
        peer_(peer),
        first_expert_(shape_.experts.first_of(peer)),
        counted_experts_(shape_.is_token_major() ? 0 : shape_.experts.first_of(peer + 1) - first_expert_),
        first_return_row_(first_return_row),
        routing_(routing) {}

  // The routing warps call it. It calls `on_token(token, its choices on the peer, row)` for every token.
  template <typename OnToken>
  __device__ __forceinline__ MessageSizes write(OnToken on_token) const {
    extern __shared__ uint4 tally_memory[];
    Tally tally(tally_memory, counted_experts_);
    const int tile_tokens = RoutingWarps::threads();
    uint32_t rows = 0, answers = 0;
    for (int tile = 0; tile < params_.tokens; tile += tile_tokens) {
      for (int local = threadIdx.x; local < counted_experts_; local += tile_tokens)
        tally.start_tile(local, tile ? tally.count(local) : 0);
      const int token = tile + threadIdx.x;
      const unsigned theirs = choices_on(params_, token, peer_, 1);
      const unsigned answered = answered_choices(params_, token, theirs);
      RoutingWarps::sync();
      for (unsigned rest = counted_experts_ ? answered : 0; rest; rest &= rest - 1)
        tally.choose(expert(token, __ffs(rest) - 1) - first_expert_, threadIdx.x);
      // Rows count in the high half, and answered choices in the low.
      const BlockSum sums = RoutingWarps::sum((theirs != 0) << 16 | __popc(answered));
      const uint32_t row = rows + (sums.before >> 16);
      if (token < params_.tokens) on_token(token, theirs, row);
      if (theirs) write_token(tally, token, theirs, answered, row, answers + (sums.before & 0xffff));
      rows += sums.total >> 16, answers += sums.total & 0xffff;
      RoutingWarps::sync();
    }
    for (int local = threadIdx.x; rows && local < counted_experts_; local += tile_tokens)
      reinterpret_cast<int*>(routing_)[local] = tally.count(local);
    return {shape_, rows, answers};
  }

 private:
  __device__ __forceinline__ uint32_t choice(int token, int k) const { return token * shape_.topk.value + k; }
  __device__ __forceinline__ int expert(int token, int k) const {
    return expert_of(params_, choice(token, k));
  }

  __device__ __forceinline__ void write_token(const Tally& tally, int token, unsigned theirs,
                                              unsigned answered, uint32_t row,
                                              uint32_t first_position) const {
    if (shape_.is_token_major()) write_picks(token, theirs, row);
    for (unsigned rest = theirs; rest; rest &= rest - 1) {
      const int k = __ffs(rest) - 1, ours = expert(token, k);
      Sent& sent = params_.wait.handle.sent[choice(token, k)];
      if (!(answered >> k & 1)) {
        sent = {-1, Sent::kSummed};
        continue;
      }
      const uint16_t terms = __popc(answered), earlier = __popc(answered & ((1u << k) - 1));
      const uint32_t position = first_position + earlier;
      sent = {ours, !shape_.is_weighted ? first_return_row_ + position
                    : earlier           ? Sent::kSummed
                                        : first_return_row_ + row};
      if (shape_.is_token_major()) continue;
      const int local = ours - first_expert_;
      shape_.entry(routing_, position) =
          Entry::for_remote(token, tally.count_before(local, threadIdx.x), local, row);
      if (shape_.is_weighted)
        shape_.weighted_entry(routing_, position).summand = {total_weight(token, k, rest), terms, earlier};
    }
  }

  __device__ __forceinline__ void write_picks(int token, unsigned theirs, uint32_t row) const {
    Pick* const picks = reinterpret_cast<Pick*>(routing_) + row * shape_.topk.value;
    for (int k = 0; k < shape_.topk.value; ++k) {
      const bool is_theirs = theirs >> k & 1;
      picks[k] = {static_cast<int16_t>(is_theirs ? expert(token, k) : -1), static_cast<uint16_t>(token),
                  is_theirs ? params_.weights[choice(token, k)] : 0.0f};
    }
  }

  // Of the `choices` that name the same expert as choice k, which is the first of them.
  __device__ __forceinline__ float total_weight(int token, int k, unsigned choices) const {
    float total = params_.weights[choice(token, k)];
    while (choices &= choices - 1)
      if (const int later = __ffs(choices) - 1; expert(token, later) == expert(token, k))
        total = __fadd_rn(total, params_.weights[choice(token, later)]);
    return total;
  }

  const PutDispatch& params_;
  const Shape& shape_;
  const int peer_, first_expert_, counted_experts_;
  const uint32_t first_return_row_;
  char* const routing_;
};

}  // namespace ll_ep::internode_ll
