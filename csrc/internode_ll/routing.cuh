// The block of dispatch_send that tells each peer which token goes to which of its experts.
#pragma once

#include "internode_ll/handshake.cuh"

namespace ll_ep::internode_ll {

// Tokens are taken a tile at a time. A bit per token and expert finds duplicates, and counting the
// bits below a token's gives its place, whatever order the threads ran in.
class Tally {
 public:
  static constexpr int kTileTokens = 128;
  static constexpr int kBytesPerExpert = sizeof(Words<uint32_t>) + sizeof(int);

  __device__ __forceinline__ Tally(void* shared, int experts)
      : chosen_(static_cast<Words<uint32_t>*>(shared)), earlier_(reinterpret_cast<int*>(chosen_ + experts)) {}

  __device__ __forceinline__ void start_tile(int expert, int earlier_tokens) {
    chosen_[expert] = {};
    earlier_[expert] = earlier_tokens;
  }

  // False if the token has chosen this expert already.
  __device__ __forceinline__ bool choose(int expert, int tile_token) {
    const uint32_t bit = 1u << tile_token % 32;
    return !(atomicOr(&chosen_[expert].word[tile_token / 32], bit) & bit);
  }

  __device__ __forceinline__ int count_before(int expert, int tile_token) const {
    const Words<uint32_t> chosen = chosen_[expert];
    int count = earlier_[expert];
#pragma unroll
    for (int i = 0; i < Words<uint32_t>::kCount; ++i) {
      const uint32_t lowest_bits = __funnelshift_lc(~0u, 0, max(tile_token - 32 * i, 0));
      count += __popc(chosen.word[i] & lowest_bits);
    }
    return count;
  }

  __device__ __forceinline__ int count(int expert) const { return count_before(expert, kTileTokens); }

 private:
  Words<uint32_t>* chosen_;
  int* earlier_;
};

// The order of a peer's entries is free, since each names its own place.
__device__ __forceinline__ int claim_entry(int* entry_counts, int peer, unsigned claiming_lanes) {
  const unsigned same_peer = __match_any_sync(claiming_lanes, peer);
  const int ahead = __popc(same_peer & lanes_below());
  const int first = ahead == 0 ? atomicAdd(&entry_counts[peer], __popc(same_peer)) : 0;
  return __shfl_sync(claiming_lanes, first, __ffs(same_peer) - 1) + ahead;
}

__device__ __forceinline__ void send_routing(const DispatchSend& params, Send& send) {
  extern __shared__ uint4 tally_memory[];
  __shared__ int entry_counts[kMaxRanks];
  const Window& window = params.window;
  const Shape& shape = params.shape;
  const int topk = shape.topk.value;
  const int tile_tokens = min(Tally::kTileTokens, shape.topk.quotient(blockDim.x));
  const int tile_token = shape.topk.quotient(threadIdx.x);
  const int k = shape.topk.remainder(threadIdx.x);
  const auto is_mine = [&](int token) { return tile_token < tile_tokens && token < params.tokens; };
  const auto load_id = [&](int token) { return is_mine(token) ? params.ids[token * topk + k] : -1; };

  int64_t next_id = load_id(tile_token);
  Tally tally(tally_memory, shape.experts.count);
#pragma unroll 1
  for (int expert = threadIdx.x; expert < shape.experts.count; expert += blockDim.x)
    tally.start_tile(expert, 0);
#pragma unroll 1
  for (int peer = threadIdx.x; peer < window.ranks; peer += blockDim.x) entry_counts[peer] = 0;
  open_send<kDispatch>(window, send);
  char* const inbox = window.inbox(send.epoch, window.rank);

  for (int tile = 0;; tile += tile_tokens) {
    const int token = tile + tile_token;
    const int64_t id = next_id;
    next_id = load_id(token + tile_tokens);
    const bool valid = shape.experts.contains(id);
    if (LL_EP_UNLIKELY(!valid && id != -1))
      report_bad_id(window, Phase::kDispatchSend, send.epoch, token, id);
    const int expert = static_cast<int>(id);
    const bool delivers = valid && tally.choose(expert, tile_token);
    if (is_mine(token)) params.handle.sent_to[token * topk + k] = delivers ? expert : -1;

    const unsigned delivering_lanes = __ballot_sync(kAllLanes, delivers);
    const ExpertHome home = shape.experts.home(delivers ? expert : 0);
    const int position = delivers ? claim_entry(entry_counts, home.rank, delivering_lanes) : 0;
    __syncthreads();
    if (delivers && send.live[home.rank]) {
      Entry* entries = reinterpret_cast<Entry*>(on_peer(window, home.rank, inbox) + shape.entries_offset);
      entries[position] = {
          static_cast<uint16_t>(token), static_cast<uint16_t>(tally.count_before(expert, tile_token)),
          static_cast<uint16_t>(home.local_expert), static_cast<uint8_t>(k), static_cast<uint8_t>(topk)};
    }
    if (tile + tile_tokens >= params.tokens) break;
    __syncthreads();
#pragma unroll 1
    for (int each = threadIdx.x; each < shape.experts.count; each += blockDim.x)
      tally.start_tile(each, tally.count(each));
    __syncthreads();
  }

#pragma unroll 1
  for (int expert = threadIdx.x; expert < shape.experts.count; expert += blockDim.x) {
    const ExpertHome home = shape.experts.home(expert);
    if (send.live[home.rank])
      reinterpret_cast<int*>(on_peer(window, home.rank, inbox))[home.local_expert] = tally.count(expert);
  }
#pragma unroll 1
  for (int peer = threadIdx.x; peer < window.ranks; peer += blockDim.x) {
    const Header header{shape.signature, static_cast<uint32_t>(entry_counts[peer])};
    if (send.live[peer]) protocol_of(window).post_header(kDispatch, peer, send.epoch, header);
  }
  if (threadIdx.x == 0) *params.handle.epoch = send.epoch;
}

}  // namespace ll_ep::internode_ll
