// How a dispatch's receive begins, in either layout.
#pragma once

#include "common/nan_fill.cuh"
#include "common/row_piece.cuh"
#include "internode_ll/flagged_rows.cuh"
#include "internode_ll/kernels.h"

namespace ll_ep::internode_ll {

// In shared memory: all sources' entries as one list, so that work is even whichever ranks have the tokens.
struct EntryList {
  static constexpr uint32_t kLost = 1u << 31;  // In the total, if a source is missing that must not be.

  uint32_t starts[kMaxRanks + 1];
  Lines rows_offsets[kMaxRanks];
  uint32_t flagged_sources;  // A bit for each whose entries have flags.

  __device__ __forceinline__ void clear(int ranks) {
#pragma unroll 1
    for (int source = threadIdx.x; source <= ranks; source += blockDim.x) starts[source] = 0;
    if (threadIdx.x == 0) flagged_sources = 0;
    __syncthreads();
  }

  __device__ __forceinline__ void add(int source, uint32_t entries, int ranks) {
#pragma unroll 1
    for (int later = source + 1 + lane_index(); later <= ranks; later += kWarpSize)
      atomicAdd(&starts[later], entries);
  }

  __device__ __forceinline__ void mark_lost(int ranks) { atomicOr(&starts[ranks], kLost); }

  __device__ __forceinline__ bool is_lost(int ranks) const { return starts[ranks] & kLost; }

  // None of the rest may be used if it is lost.
  __device__ __forceinline__ uint32_t entries_of(int source) const {
    return starts[source + 1] - starts[source];
  }

  __device__ __forceinline__ bool has_flags(int source) const { return flagged_sources >> source & 1; }

  __device__ __forceinline__ FlaggedEntries flagged_entries() const {
    return FlaggedEntries(inclusive_sum(has_flags(lane_index()) ? entries_of(lane_index()) : 0));
  }

  // False for a masked source too, whose inbox must not be read.
  __device__ __forceinline__ bool has(int source) const { return starts[source + 1] != starts[source]; }

  __device__ __forceinline__ int source_of(uint32_t index, int ranks) const {
    const auto ended_from = [&](int first) {
      const int source = first + lane_index();
      return __popc(__ballot_sync(kAllLanes, source < ranks && starts[source + 1] <= index));
    };
    int ended = ended_from(0);
#pragma unroll 1
    for (int first = kWarpSize; LL_EP_UNLIKELY(first < ranks); first += kWarpSize) ended += ended_from(first);
    return ended;
  }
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

// What a receive can leave out.
enum class Sources {
  kAny,
  kWithoutFlags,  // The rows are not whole vectors.
  kPlain          // None is remote, and none sends NVFP4.
};

template <Sources kSources>
constexpr bool kMayHaveFlags = kSources != Sources::kWithoutFlags && kHasFlags;

// Lists all peers' entries, after a clear(). The caller follows it with a barrier.
template <Sources kSources, typename Params, typename OwnSend>
__device__ __forceinline__ void list_entries(const Params& params, const OwnSend& own_send, EntryList& list) {
  const Window& window = params.window;
  const Shape& shape = params.shape;
  constexpr bool kPlain = kSources == Sources::kPlain;
  watch_peers<kDispatch>(
      window, own_send, shape.signature, nullptr, params.waited_ns,
      [&](int peer, bool present, const Header& header) {
        if (!present) return;
        list.add(peer, header.detail, window.ranks);
        const bool has_flags =
            kMayHaveFlags<kSources> && !header.stamps && (kPlain || !params.handle.remote_routes);
        if (has_flags && header.detail && lane_index() == 0) atomicOr(&list.flagged_sources, 1u << peer);
        if (!kPlain && lane_index() == 0)
          list.rows_offsets[peer] =
              header.stamps ? shape.rows_offset : shape.packed_rows_offset(header.detail);
        if (!kPlain && shape.format == Format::kNvfp4 &&
            !agrees_on_global_scale(params, peer, own_send.epoch(), has_flags))
          list.mark_lost(window.ranks);
      },
      [&](int peer) {
        if (!may_be_absent(window, kDispatch, peer)) list.mark_lost(window.ranks);
      });
}

// The same in far fewer steps, and with its barrier, if every peer is there and has flags. Otherwise false.
template <typename Params, typename OwnSend>
__device__ __forceinline__ bool list_flagged_entries(const Params& params, const OwnSend& own_send,
                                                     uint32_t& end) {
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
  end = ends[lane_index()];
  return __all_sync(kAllLanes, end != kNotAll);
}

// Warps judge a peer separately, so any one that lacks a source must be able to overwrite all of a result.
// They take slices of it in turn, and call `fill(data, words, bits)` for each of its arrays.
template <typename VisitArrays>
__device__ __forceinline__ void spoil_received(const Handle& handle, VisitArrays visit_arrays) {
  constexpr uint32_t kSlices = 2048;
#pragma unroll 1
  for (;;) {
    const uint32_t slice =
        __shfl_sync(kAllLanes, lane_index() == 0 ? atomicAdd(handle.nan_slices(), 1) : 0, 0);
    if (slice >= kSlices) return;
    visit_arrays([&](void* data, uint64_t words, uint32_t bits = kNanBits) {
      const uint64_t end = words * (slice + 1) / kSlices;
#pragma unroll 1
      for (uint64_t word = words * slice / kSlices + lane_index(); word < end; word += kWarpSize)
        static_cast<uint32_t*>(data)[word] = bits;
    });
  }
}

// Leaves combine the extent of the routes, and frees the slot unless the caller reads its rows there.
template <bool kAllSameNode = false, typename Params>
__device__ __forceinline__ void close_receive(const Params& params, const EntryList& list, Epoch epoch,
                                              bool is_held) {
  const Window& window = params.window;
  const Handle& handle = params.handle;
  if (blockIdx.x != 0) return;
  if (threadIdx.x == 0) *handle.route_count() = list.starts[window.ranks];
  if (!kAllSameNode && handle.remote_routes && threadIdx.x < window.ranks) {
    uint32_t rows = list.entries_of(threadIdx.x);
    char* const inbox = advance(window.base, window.inbox(slot_of(epoch), threadIdx.x));
    if (rows && params.shape.is_weighted) rows = params.shape.entry(inbox, rows - 1).row() + 1;
    handle.remote_routes[threadIdx.x].first = list.starts[threadIdx.x];
    handle.remote_routes[threadIdx.x].count = rows;
  }
  if (!is_held) mark_drained<kDispatch>(window, epoch);
}

// Runs a receive of either layout. `Layout` has deliver_stamped(), deliver_flagged(), deliver_mixed() and
// spoil(), each for the whole block. At a few tokens the time goes by instructions, so each kernel starts
// with the shortest way for peers whose calls are like this rank's.
template <typename Layout, Sources kSources, typename OwnSend, bool kOwnFlags, typename Params>
__device__ __forceinline__ void receive_entries(const Params& params, int slot = kAnySlot) {
  __shared__ EntryList list;
  const Window& window = params.window;
  constexpr bool kPlain = kSources == Sources::kPlain;
  if (!kOwnFlags) list.clear(window.ranks);
  if (warp_index() == (kOwnFlags ? 1 : window.ranks)) ptx::fetch_parameters(params);
  const WarpItems warp_items(gridDim.x);
  ptx::follow_previous_kernel();
  const OwnSend own_send(window, params.epoch, slot);
  const Layout layout{params, list, warp_items, own_send.epoch()};

  bool is_whole = true;
  if constexpr (kOwnFlags) {
    uint32_t end;
    const bool all_have_flags = list_flagged_entries(params, own_send, end);
    own_send.count_block();
    if (all_have_flags) {
      const FlaggedEntries entries(end);
      const uint32_t routes = entries.count();
      is_whole = layout.deliver_flagged(entries);
      if (is_whole && blockIdx.x == 0 && threadIdx.x == 0) *params.handle.route_count() = routes | kInCells;
      if (is_whole && !Layout::kIsHeld) mark_drained<kDispatch>(window, own_send.epoch());
    }
    if (all_have_flags & is_whole) return;
    if (is_whole) list.clear(window.ranks);
  }
  if (is_whole) {
    list_entries<kSources>(params, own_send, list);
    __syncthreads();
    is_whole = !list.is_lost(window.ranks);
    const bool is_mixed = kOwnFlags || (kMayHaveFlags<kSources> && list.flagged_sources);
    if constexpr (!kOwnFlags) {
      // A branch around these would move them behind the rarer ways, a miss in the instruction cache away.
      const bool is_usual = is_whole & !is_mixed;
      layout.deliver_stamped(is_usual ? list.starts[window.ranks] : 0, is_usual);
      if (is_usual) close_receive<kPlain>(params, list, own_send.epoch(), Layout::kIsHeld);
      if (ptx::opaque(is_usual)) return;
    }
    if (kMayHaveFlags<kSources> && is_whole && layout.deliver_mixed())
      return close_receive<true>(params, list, own_send.epoch(), Layout::kIsHeld);
  }
  own_send.wait_until_opened();
  layout.spoil(own_send);
}

inline Grid grid_for_receive(int max_sms, const Window& window, int expected_items, bool has_flags) {
  Grid grid(expected_items, max_sms, 1);
  grid.blocks = max_sms;  // Peers may have far more tokens than this rank.
  grid.widen_to(std::max(kMinCopyWarps, has_flags ? 0 : window.ranks + 1));
  return grid;
}

}  // namespace ll_ep::internode_ll
