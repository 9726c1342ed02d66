// The block of dispatch_send that tells each same-node peer which token goes to which of its experts.
#pragma once

#include "internode_ll/flagged_rows.cuh"
#include "internode_ll/tally.cuh"

namespace ll_ep::internode_ll {

// How a choice joins its token's other choices of the same rank, where the weights travel. All a token's
// choices are in one warp, with later ones in lower lanes.
struct Grouping {
  bool delivers;  // It is the token's first choice of its expert.
  uint32_t position;
  Summand summand;

  __device__ __forceinline__ Grouping(bool valid, int expert, int peer, float weight, int token_lanes,
                                      uint32_t* entry_counts) {
    // Far quicker than matching among all the warp's lanes.
    const int ours = valid ? peer * kMaxExperts + expert : -1;
    unsigned same_expert = 1u << lane_index(), same_peer = same_expert;
#pragma unroll 4
    for (int distance = 1; distance < token_lanes; ++distance) {
      const unsigned difference = ours ^ __shfl_xor_sync(kAllLanes, ours, distance);
      const unsigned lane = 1u << (lane_index() ^ distance);
      same_expert |= difference == 0 ? lane : 0;
      same_peer |= difference < kMaxExperts ? lane : 0;
    }
    const unsigned earlier = ~lanes_below() << 1;
    delivers = valid && !(same_expert & earlier);
    const unsigned group = same_peer & __ballot_sync(kAllLanes, delivers);
    summand = {weight, static_cast<uint16_t>(__popc(group)), static_cast<uint16_t>(__popc(group & earlier))};
    const uint32_t start = delivers && !summand.place ? atomicAdd(&entry_counts[peer], summand.terms) : 0;
    position = __shfl_sync(kAllLanes, start, highest_lane(group | 1)) + summand.place;
    for (unsigned repeats = delivers ? same_expert & lanes_below() : 0; __any_sync(kAllLanes, repeats);) {
      const int lane = highest_lane(repeats | 1);
      const float more = __shfl_sync(kAllLanes, weight, lane);
      if (repeats) summand.weight = __fadd_rn(summand.weight, more);
      repeats &= ~(1u << lane);
    }
  }

 private:
  __device__ __forceinline__ static int highest_lane(unsigned lanes) { return kWarpSize - 1 - __clz(lanes); }
};

// Ids are dealt from the block's last thread down, and experts from its second warp up, so that they
// fall to different warps where there are few.
template <bool kWeighted, Delivery kDelivery>
__device__ __forceinline__ void send_routing(const DispatchSend& params, Send& send) {
  extern __shared__ uint4 tally_memory[];
  __shared__ uint32_t entry_counts[kMaxRanks];
  const Window& window = params.window;
  const Shape& shape = params.shape;
  constexpr bool kFlags = kDelivery != Delivery::kStamps;
  const int topk = shape.topk.value;
  const Divisor& lanes = kWeighted ? params.token_lanes : shape.topk;
  const int tile_tokens = min(Tally::kTileTokens, lanes.quotient(blockDim.x));
  const int from_last = blockDim.x - 1 - threadIdx.x;
  const int tile_token = lanes.quotient(from_last);
  const int k = lanes.remainder(from_last);
  const auto is_mine = [&](int token) {
    return tile_token < tile_tokens && token < params.tokens && (!kWeighted || k < topk);
  };
  RawId raw_id;
  float weight = 0;
  const auto load_choice = [&](int token) {
    raw_id = is_mine(token) ? params.ids.load(token * topk + k) : RawId{};
    if (kWeighted && is_mine(token)) weight = params.weights[token * topk + k];
  };

  ptx::wait_for_previous_kernel();
  load_choice(tile_token);
  if (kFlags) Courier::set_out(window);
  Tally tally(tally_memory, shape.experts.count);
#pragma unroll 1
  for (int expert = from_last; expert < shape.experts.count; expert += blockDim.x)
    tally.start_tile(expert, 0);
  if (threadIdx.x < window.ranks) entry_counts[threadIdx.x] = 0;
  __syncthreads();
  gather_credits<kDispatch, kDelivery>(window, send);
  const auto inbox = [&] { return window.inbox(slot_of(send.epoch), window.rank); };
  const auto cells = [&] { return own_inbox(window, params.cells, send); };

  for (int tile = 0;; tile += tile_tokens) {
    const int token = tile + tile_token;
    const int expert = params.ids.narrow(raw_id);
    const bool valid = shape.experts.contains(expert);
    const int peer = shape.experts.rank_of(valid ? expert : 0);
    bool delivers = valid && tally.choose(expert, tile_token);
    // The order of a peer's entries is free, since each names its own place.
    uint32_t position;
    Summand summand{};
    if constexpr (kWeighted) {
      const Grouping grouping(valid, expert, peer, weight, lanes.value, entry_counts);
      delivers = grouping.delivers, position = grouping.position, summand = grouping.summand;
    } else {
      position = delivers ? atomicAdd(&entry_counts[peer], 1) : 0;
    }
    tile == 0 ? open_send<kDispatch, kDelivery>(window) : __syncthreads();
    if (LL_EP_UNLIKELY(!valid && expert != -1))
      report_bad_id(window, Phase::kDispatchSend, send.epoch, token, params.ids.whole(raw_id));
    const uint32_t place = delivers ? tally.count_before(expert, tile_token) : 0;
    if (delivers && send.is_live(peer)) {
      const Entry entry = Entry::for_same_node(token, place, expert - shape.experts.first_of(peer), k, topk);
      ListedEntry<kWeighted> listed{entry};
      if constexpr (kWeighted) listed.summand = summand;
      if constexpr (kFlags) {
        put_cells(send.offsets[peer], params.cells.entry<ListedEntry<kWeighted>>(cells(), position), listed,
                  flag_of(send.epoch));
      } else {
        send.on<ListedEntry<kWeighted>>(window, peer, inbox() + shape.entries_offset)[position] = listed;
      }
    }
    if (is_mine(token)) {
      const uint32_t choice = token * topk + k;
      const bool is_summed = kWeighted && (!delivers || summand.place);
      if (!valid || !send.is_remote(peer))
        params.handle.sent[choice] = {delivers ? expert : -1,
                                      is_summed ? Sent::kSummed : window.return_row(choice, position)};
      if constexpr (kWeighted)
        params.handle.choices[choice] = {static_cast<int16_t>(valid || expert == -1 ? expert : Ids::kInvalid),
                                         0, weight};
    }
    if (tile + tile_tokens >= params.tokens) break;
    load_choice(token + tile_tokens);
    __syncthreads();
#pragma unroll 1
    for (int each = threadIdx.x; each < shape.experts.count; each += blockDim.x)
      tally.start_tile(each, tally.count(each));
    __syncthreads();
  }

  if (threadIdx.x < window.ranks) {
    const Header header{shape.signature, entry_counts[threadIdx.x], kFlags ? 0 : params.token_blocks + 1};
    announce<kDispatch>(window, to_own_peer(window, send), header);
    hand_over<kDispatch, kDelivery>(window, send, params.handle, params.handle.epoch);
  }
  // The first warp has just had the headers to post.
  const int after_first_warp = threadIdx.x - kWarpSize + (warp_index() == 0 ? blockDim.x : 0);
#pragma unroll 1
  for (int expert = after_first_warp; expert < shape.experts.count; expert += blockDim.x) {
    const int peer = shape.experts.rank_of(expert);
    const int local_expert = expert - shape.experts.first_of(peer);
    if (!send.is_live(peer)) continue;
    if constexpr (kFlags) {
      put_cells(send.offsets[peer], params.cells.count(cells(), local_expert), tally.count(expert),
                flag_of(send.epoch));
    } else {
      send.on<int>(window, peer, inbox())[local_expert] = tally.count(expert);
    }
  }
}

}  // namespace ll_ep::internode_ll
