// How a dispatch's receive learns what its sources have sent, in either layout.
#pragma once

#include "internode_ll/flagged_rows.cuh"

namespace ll_ep::internode_ll {

// What a receive can leave out.
enum class Sources {
  kAny,
  kWithoutFlags,  // The rows are not whole vectors.
  kPlain          // They fit a warp's lanes, none is remote, and none sends NVFP4.
};

template <typename Params>
bool has_plain_sources(const Params& params) {
  return params.window.ranks <= kWarpSize && !params.handle.remote_routes &&
         params.shape.format != Format::kNvfp4;
}

template <Sources kSources>
constexpr bool kMayHaveFlags = kSources != Sources::kWithoutFlags && kHasFlags;

// Each lane of a warp stands for a run of this many sources.
template <Sources kSources>
__device__ __forceinline__ int sources_per_lane(int ranks) {
  return kSources == Sources::kPlain ? 1 : ceil_div(ranks, kWarpSize);
}

// In shared memory, from the warps that watch the sources.
struct Arrivals {
  static constexpr uint32_t kFlagged = 1u << 30;
  static constexpr uint32_t kLost = 1u << 31;  // It is missing, and must not be.

  uint32_t ends[kWarpSize];  // Of each lane's sources' entries.
  uint32_t marked_entries[kMaxRanks];
  Lines rows_offsets[kMaxRanks];

  __device__ __forceinline__ void clear() {
    if (warp_index() == 0) ends[lane_index()] = marked_entries[lane_index()] = 0;
    __syncthreads();
  }

  // A whole warp calls it.
  __device__ __forceinline__ void add(int source, int sources_per_lane, uint32_t entries, uint32_t marks) {
    if ((lane_index() + 1) * sources_per_lane > source) atomicAdd(&ends[lane_index()], entries);
    if (lane_index() == 0) marked_entries[source] = entries | marks;
  }

  __device__ __forceinline__ uint32_t entries_of(int source) const {
    return marked_entries[source] % kFlagged;
  }
};

// All sources' entries as one list, so that work is even whichever ranks have the tokens. Every warp has its
// own copy, spread over its lanes.
template <Sources kSources>
class EntryList {
 public:
  struct Place {
    int source;
    uint32_t position, index;
  };

  __device__ __forceinline__ EntryList(const Arrivals& arrivals, int ranks)
      : arrivals_(&arrivals), run_(sources_per_lane<kSources>(ranks)), end_(arrivals.ends[lane_index()]) {
    const uint32_t count = arrivals.ends[kWarpSize - 1];
    uint32_t marked = arrivals.marked_entries[lane_index()];
#pragma unroll 1
    for (int source = kWarpSize + lane_index(); LL_EP_UNLIKELY(run() > 1) && source < ranks;
         source += kWarpSize)
      marked |= arrivals.marked_entries[source];
    is_whole_ = __all_sync(kAllLanes, !(marked & Arrivals::kLost));
    count_ = is_whole_ ? count : 0;
    flagged_ = __ballot_sync(kAllLanes, marked & Arrivals::kFlagged);
    stamped_ = __ballot_sync(kAllLanes, marked) & ~flagged_;
  }

  // Where every source has flags. Lane s has where the entries of source s end.
  __device__ __forceinline__ EntryList(uint32_t end, uint32_t count, bool is_whole)
      : end_(end), count_(count), flagged_(kAllLanes), stamped_(0), is_whole_(is_whole) {}

  // Otherwise it counts as empty.
  __device__ __forceinline__ bool is_whole() const { return is_whole_; }

  __device__ __forceinline__ uint32_t count() const { return count_; }

  __device__ __forceinline__ bool any_has_flags() const { return kMayHaveFlags<kSources> && flagged_; }
  __device__ __forceinline__ bool any_has_stamps() const { return stamped_; }

  // Flags need a lane for each source, so beyond that there are none.
  __device__ __forceinline__ bool has_flags(int source) const {
    return kMayHaveFlags<kSources> && flagged_ >> source % kWarpSize & 1;
  }

  // False for a masked source too, whose inbox must not be read.
  __device__ __forceinline__ bool has_stamped_entries(int source) const {
    return run() == 1 ? stamped_ >> source & 1 : arrivals_->entries_of(source);
  }

  __device__ __forceinline__ Lines rows_offset(int source) const { return arrivals_->rows_offsets[source]; }

  // A whole warp calls these two, with a source for each lane.
  __device__ __forceinline__ uint32_t start_of(int source) const {
    const int lane = source / run();
    uint32_t start = __shfl_sync(kAllLanes, end_, lane - 1) * (lane > 0);
#pragma unroll 1
    for (int earlier = lane * run(); earlier < source; ++earlier) start += arrivals_->entries_of(earlier);
    return start;
  }

  __device__ __forceinline__ uint32_t entries_of(int source) const {
    return run() == 1 ? __shfl_sync(kAllLanes, end_, source) - start_of(source)
                      : arrivals_->entries_of(source);
  }

  // A whole warp calls it.
  __device__ __forceinline__ Place find(uint32_t index) const {
    int source = __popc(__ballot_sync(kAllLanes, end_ <= index)) * run();
    uint32_t position = index - __reduce_max_sync(kAllLanes, end_ <= index ? end_ : 0);
#pragma unroll 1
    while (LL_EP_UNLIKELY(run() > 1) && position >= arrivals_->entries_of(source))
      position -= arrivals_->entries_of(source++);
    return {source, position, index};
  }

  // Calls `copy(place, piece)` for this warp's share of the entries of one kind, until that returns false.
  template <bool kFlagged, typename Copy>
  __device__ __forceinline__ bool for_each_piece(WarpItems warp_items, const Divisor& pieces,
                                                 Copy copy) const {
    const int items = count_ * pieces.value;
#pragma unroll 1
    for (int item = warp_items.first; item < items; item += warp_items.step) {
      const Place place = find(pieces.quotient(item));
      if (has_flags(place.source) == kFlagged && !copy(place, pieces.remainder(item))) return false;
    }
    return true;
  }

 private:
  __device__ __forceinline__ int run() const { return kSources == Sources::kPlain ? 1 : run_; }

  const Arrivals* arrivals_ = nullptr;
  int run_ = 1;
  uint32_t end_, count_;
  uint32_t flagged_, stamped_;  // A bit for each lane.
  bool is_whole_;
};

// The experts undo one global scale, so every source must have applied this rank's. A whole warp calls it.
template <typename Params>
__device__ __forceinline__ bool agrees_on_global_scale(const Params& params, int peer, Epoch epoch,
                                                       bool has_flags) {
  const Window& window = params.window;
  const int slot = slot_of(epoch);
  const auto scale_from = [&](int rank) {
    return ptx::load_between_blocks(&protocol_of(window).from(rank, kDispatch).global_scales[slot]);
  };
  __syncwarp();  // Puts the loads behind every lane's acquire.
  const uint32_t ours = scale_from(window.rank);
  uint32_t theirs = scale_from(peer);
  if (has_flags &&
      !wait_for_value(window, epoch, peer,
                      params.cells.global_scale(params.cells.inbox(slot, peer, window.ranks)), theirs))
    return false;
  if (ours != theirs && lane_index() == 0)
    mask_peer(window, peer, {Cause::kOtherScale, Phase::kDispatchReceive, epoch, ours, theirs});
  return ours == theirs;
}

// The whole block calls it, once `arrivals` is clear.
template <Sources kSources, typename Params, typename OwnSend>
__device__ __forceinline__ EntryList<kSources> list_entries(const Params& params, const OwnSend& own_send,
                                                            Arrivals& arrivals) {
  const Window& window = params.window;
  const Shape& shape = params.shape;
  constexpr bool kPlain = kSources == Sources::kPlain;
  const auto note = [&](int peer, bool present, const Header& header) {
    const bool has_flags =
        kMayHaveFlags<kSources> && !header.stamps && (kPlain || !params.handle.remote_routes);
    const uint32_t entries = present ? header.detail : 0;
    uint32_t marks = has_flags && entries ? Arrivals::kFlagged : 0;
    if (!present && !may_be_absent(window, kDispatch, peer)) marks = Arrivals::kLost;
    if (!kPlain && present && shape.format == Format::kNvfp4 &&
        !agrees_on_global_scale(params, peer, own_send.epoch(), has_flags))
      marks = Arrivals::kLost;
    arrivals.add(peer, sources_per_lane<kSources>(window.ranks), entries, marks);
    if (!kPlain && lane_index() == 0)
      arrivals.rows_offsets[peer] =
          header.stamps ? shape.rows_offset : shape.packed_rows_offset(header.detail);
  };
  watch_peers<kDispatch>(window, own_send, shape.signature, nullptr, params.waited_ns, note);
  __syncthreads();
  return {arrivals, window.ranks};
}

// The same in far fewer steps, if every peer is there and has flags. Otherwise the list is not whole.
template <typename Params, typename OwnSend>
__device__ __forceinline__ EntryList<Sources::kPlain> list_flagged_entries(const Params& params,
                                                                           const OwnSend& own_send) {
  constexpr uint32_t kNotAll = ~0u;
  __shared__ uint32_t ends[kMaxFlaggedRanks];
  if (warp_index() == 0) {
    Verdict verdict{{}, true};
    if (lane_index() < params.window.ranks)
      verdict = watch_header<kDispatch>(params.window, lane_index(), own_send, params.shape.signature,
                                        nullptr, params.waited_ns);
    const bool has_all = __all_sync(kAllLanes, verdict.is_present & !verdict.header.stamps);
    const uint32_t ours = inclusive_sum(verdict.header.detail);
    ends[lane_index()] = has_all ? ours : kNotAll;
  }
  __syncthreads();
  const uint32_t end = ends[lane_index()];
  const bool has_all = __all_sync(kAllLanes, end != kNotAll);
  return {end, __reduce_max_sync(kAllLanes, end == kNotAll ? 0 : end), has_all};
}

}  // namespace ll_ep::internode_ll
