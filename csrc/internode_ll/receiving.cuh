// The steps of a dispatch's receive, in either layout.
#pragma once

#include "common/nan_fill.cuh"
#include "common/row_piece.cuh"
#include "internode_ll/entry_list.cuh"
#include "internode_ll/kernels.h"

namespace ll_ep::internode_ll {

constexpr uint32_t kNanSlices = 2048;

// One copy serves all of a result's arrays, since a longer kernel starts later.
inline __device__ __noinline__ void fill_slice(uint32_t slice, void* data, uint64_t words, uint32_t bits) {
  const uint64_t first = words * slice / kNanSlices, end = words * (slice + 1) / kNanSlices;
  fill_with_nan(static_cast<uint32_t*>(data) + first, end - first, lane_index(), kWarpSize, bits);
}

// Warps judge a peer separately, so any one that lacks a source must be able to overwrite all of a result.
// They take slices of it in turn, and call `fill(data, words, bits)` for each of its arrays.
template <typename VisitArrays>
__device__ __forceinline__ void spoil_received(const Handle& handle, VisitArrays visit_arrays) {
#pragma unroll 1
  for (;;) {
    const uint32_t slice =
        __shfl_sync(kAllLanes, lane_index() == 0 ? atomicAdd(handle.nan_slices(), 1) : 0, 0);
    if (slice >= kNanSlices) return;
    visit_arrays(
        [&](void* data, uint64_t words, uint32_t bits = kNanBits) { fill_slice(slice, data, words, bits); });
  }
}

// Leaves combine the extent of the routes, and frees the slot unless the caller reads its rows there.
template <Sources kSources, typename Params>
__device__ __forceinline__ void close_receive(const Params& params, const EntryList<kSources>& list,
                                              Epoch epoch, bool is_held, bool is_all_in_cells) {
  const Window& window = params.window;
  const Handle& handle = params.handle;
  if (blockIdx.x != 0) return;
  const uint32_t routes = list.count();
  if (threadIdx.x == 0) *handle.route_count() = routes | (is_all_in_cells ? kInCells : 0);
  if (!is_held) mark_drained<kDispatch>(window, epoch);
  if (kSources == Sources::kPlain || !handle.remote_routes) return;
  if (uniform_warp_index() >= peer_warps(window)) return;
  const int source = min(static_cast<int>(threadIdx.x), window.ranks - 1);
  const uint32_t first = list.start_of(source);
  const uint32_t count = list.entries_of(source);
  if (source != threadIdx.x) return;
  handle.remote_routes[source].first = first;
  handle.remote_routes[source].count = count;
}

// Runs a receive of either layout. `Layout` has copy_stamped_rows(), copy_flagged_rows(), finish() and
// spoil(), each for the whole block. The first three return false if a cell never comes.
// At a few tokens the time goes by instructions, even by those that never run. So each step is there once,
// and those for peers whose calls are like this rank's come first.
template <typename Layout, Sources kSources, typename OwnSend, bool kOwnFlags, typename Params>
__device__ __forceinline__ void receive_entries(const Params& params, int slot = kAnySlot) {
  __shared__ Arrivals arrivals;
  if (!kOwnFlags) arrivals.clear();
  if (warp_index() == (kOwnFlags ? 1 : params.window.ranks)) ptx::fetch_parameters(params);
  const WarpItems warp_items(gridDim.x);
  ptx::follow_previous_kernel();
  const OwnSend own_send(params.window, params.epoch, slot);
  const auto deliver = [&](const EntryList<kSources>& list, bool is_all_in_cells) {
    const Layout layout{params, list, warp_items, own_send.epoch()};
    if (!(kOwnFlags ? layout.copy_flagged_rows() : layout.copy_stamped_rows())) return false;
    if (!ptx::opaque(list.is_whole()) || !layout.finish()) return false;
    close_receive(params, list, own_send.epoch(), Layout::kIsHeld, is_all_in_cells);
    if (kOwnFlags) return !list.any_has_stamps() || layout.copy_stamped_rows();
    return !list.any_has_flags() || layout.copy_flagged_rows();
  };

  if constexpr (kOwnFlags) {
    EntryList<kSources> list = list_flagged_entries(params, own_send);
    own_send.count_block();
#pragma unroll 1
    for (int is_first_list = true;; is_first_list = ptx::opaque(false)) {
      if (deliver(list, is_first_list)) return;
      if (list.is_whole() || !is_first_list) break;
      arrivals.clear();
      list = list_entries<kSources>(params, own_send, arrivals);
    }
  } else {
    if (deliver(list_entries<kSources>(params, own_send, arrivals), false)) return;
  }
  own_send.wait_until_opened();
  Layout::spoil(params, own_send);
}

inline Grid grid_for_receive(int max_sms, const Window& window, int expected_items, bool has_flags) {
  Grid grid(expected_items, max_sms, 1);
  grid.blocks = max_sms;  // Peers may have far more tokens than this rank.
  grid.widen_to(std::max(kMinCopyWarps, has_flags ? 0 : window.ranks + 1));
  return grid;
}

}  // namespace ll_ep::internode_ll
