// How a dispatch's receive begins, in either layout.
#pragma once

#include "common/row_piece.cuh"
#include "internode_ll/handshake.cuh"
#include "internode_ll/kernels.h"

namespace ll_ep::internode_ll {

// In shared memory: all sources' entries as one list, so that work is even whichever ranks have the tokens.
struct EntryList {
  uint32_t starts[kMaxRanks + 1];
  Lines rows_offsets[kMaxRanks];

  __device__ __forceinline__ void clear(int ranks) {
#pragma unroll 1
    for (int source = threadIdx.x; source <= ranks; source += blockDim.x) starts[source] = 0;
    __syncthreads();
  }

  __device__ __forceinline__ void add(int source, uint32_t entries, int ranks) {
#pragma unroll 1
    for (int later = source + 1 + lane_index(); later <= ranks; later += kWarpSize)
      atomicAdd(&starts[later], entries);
  }

  // False for a masked source too, whose inbox must not be read.
  __device__ __forceinline__ bool has(int source) const { return starts[source + 1] != starts[source]; }

  __device__ __forceinline__ int source_of(uint32_t index, int ranks) const {
    int ended = 0;
#pragma unroll 1
    for (int source = lane_index(); source < ranks; source += kWarpSize) ended += starts[source + 1] <= index;
    return __reduce_add_sync(kAllLanes, ended);
  }
};

// Returns the call's epoch once its peers' entries are listed. The caller follows it with a barrier.
// `kAllNear` leaves out what only far sources need.
template <bool kAllNear = false, typename Params>
__device__ __forceinline__ Epoch list_entries(const Params& params, EntryList& list) {
  const Window& window = params.window;
  const Shape& shape = params.shape;
  list.clear(window.ranks);
  if (warp_index() == window.ranks) ptx::fetch_parameters(params);
  ptx::follow_previous_kernel();
  const Epoch epoch = load_epoch(params.epoch);
  watch_peers<kDispatch>(window, epoch, {shape.signature}, params.waited_ns,
                         [&](int peer, bool present, const Header& header) {
                           if (!present) return;
                           list.add(peer, header.detail, window.ranks);
                           if (!kAllNear && lane_index() == 0)
                             list.rows_offsets[peer] =
                                 header.stamps ? shape.rows_offset : shape.packed_rows_offset(header.detail);
                         });
  return epoch;
}

// Leaves combine the extent of the routes, and frees the slot.
template <bool kAllNear = false>
__device__ __forceinline__ void close_receive(const Window& window, const Handle& handle,
                                              const EntryList& list, Epoch epoch) {
  if (blockIdx.x != 0) return;
  if (threadIdx.x == 0) *handle.route_count = list.starts[window.ranks];
  if (!kAllNear && handle.far_routes && threadIdx.x < window.ranks) {
    FarRoutes& routes = handle.far_routes[threadIdx.x];
    routes.first = list.starts[threadIdx.x];
    routes.count = list.starts[threadIdx.x + 1] - list.starts[threadIdx.x];
  }
  mark_drained<kDispatch>(window, epoch);
}

inline Grid grid_for_receive(const Launcher& launcher, const Window& window, int expected_items) {
  Grid grid(expected_items, launcher.max_sms, 1);
  grid.blocks = launcher.max_sms;  // Peers may have far more tokens than this rank.
  grid.widen_to(std::max(kMinCopyWarps, window.ranks + 1));
  return grid;
}

}  // namespace ll_ep::internode_ll
