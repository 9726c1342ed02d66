// Copies arrived rows to their experts, ordered by source rank and token, and records the way back.
#include "common/row_piece.cuh"
#include "internode_ll/handshake.cuh"

namespace ll_ep::internode_ll {

// All sources' entries as one list, so that work is even whichever ranks have the tokens.
struct EntryList {
  int starts[kMaxRanks + 1];

  __device__ __forceinline__ void build(const Arrivals& arrivals, int ranks) {
    if (warp_index() == 0) {
      if (lane_index() == 0) starts[0] = 0;
      int earlier = 0;
#pragma unroll 1
      for (int source = lane_index(); source - lane_index() < ranks; source += kWarpSize) {
        const int end = earlier + inclusive_sum(source < ranks ? max(arrivals.entries[source], 0) : 0);
        starts[source + 1] = end;
        earlier = __shfl_sync(kAllLanes, end, kWarpSize - 1);
      }
    }
    __syncthreads();
  }

  __device__ __forceinline__ int source_of(int index, int ranks) const {
    int source = 0;
#pragma unroll 1
    for (int first = 0; first < ranks; first += kWarpSize)
      source += __popc(__ballot_sync(kAllLanes, starts[first + lane_index() + 1] <= index));
    return source;
  }
};

__device__ __forceinline__ int rows_from(const Window& window, Epoch epoch, const Arrivals& arrivals,
                                         int source, int local_expert) {
  return arrivals.has(source) ? reinterpret_cast<const int*>(window.inbox(epoch, source))[local_expert] : 0;
}

template <typename Vector>
__device__ __forceinline__ void deliver(const DispatchRecv& params, Epoch epoch, const Arrivals& arrivals,
                                        const EntryList& list, int item) {
  const Window& window = params.window;
  const Shape& shape = params.shape;
  const int index = params.split.pieces.quotient(item);
  const int piece = params.split.pieces.remainder(item);
  const int source = list.source_of(index, window.ranks);
  const char* inbox = window.inbox(epoch, source);
  const Entry entry =
      reinterpret_cast<const Entry*>(inbox + shape.entries_offset)[index - list.starts[source]];

  const char* row = inbox + shape.rows_offset + int64_t{entry.token} * shape.row_bytes;
  const RowPiece<Vector> values(row, params.split, piece);
  // A piece is at most 4,096 values, so one scale per lane covers the row.
  const int scale = piece * kWarpSize + lane_index();
  const bool has_scale = scale < shape.scale_words;
  const uint32_t scale_word =
      has_scale ? reinterpret_cast<const uint32_t*>(row + shape.scales_offset)[scale] : 0;
  int earlier_rows = 0;
#pragma unroll 1
  for (int earlier = lane_index(); earlier < source; earlier += kWarpSize)
    earlier_rows += rows_from(window, epoch, arrivals, earlier, entry.local_expert);
  const int expert_row = __reduce_add_sync(kAllLanes, earlier_rows) + entry.place;

  const int64_t output_row = int64_t{entry.local_expert} * shape.expert_rows + expert_row;
  values.store(params.values + output_row * shape.value_bytes);
  if (has_scale)
    params
        .scales[(int64_t{entry.local_expert} * shape.scale_words + scale) * shape.expert_rows + expert_row] =
        scale_word;
  if (piece == 0 && lane_index() == 0) {
    params.handle.sources[output_row] = entry.token;
    params.handle.routes[index] = {entry.local_expert, expert_row, source,
                                   entry.token * entry.topk + entry.k};
  }
}

__device__ __forceinline__ void write_counts(const DispatchRecv& params, Epoch epoch,
                                             const Arrivals& arrivals, int local_expert) {
  const Window& window = params.window;
  int total = 0;
#pragma unroll 1
  for (int source = lane_index(); source - lane_index() < window.ranks; source += kWarpSize) {
    const bool exists = source < window.ranks;
    const int rows = exists ? rows_from(window, epoch, arrivals, source, local_expert) : 0;
    const int end = total + inclusive_sum(rows);
    if (exists) params.handle.ranges[local_expert * window.ranks + source] = int64_t{end - rows} << 32 | rows;
    total = __shfl_sync(kAllLanes, end, kWarpSize - 1);
  }
  if (lane_index() != 0) return;
  params.counts[local_expert] = total;
  params.cumulative_counts.add(local_expert, total);
}

template <typename Vector>
__global__ void __launch_bounds__(kMaxThreads, 1) dispatch_recv(const __grid_constant__ DispatchRecv params) {
  __shared__ Arrivals arrivals;
  __shared__ EntryList list;
  ptx::follow_previous_kernel();
  const Epoch epoch = *params.handle.epoch;
  open_receive<kDispatch>(params.window, epoch, {params.shape.signature}, params.waited_ns, arrivals);
  list.build(arrivals, params.window.ranks);

  const Deal deal;
  const int entries = list.starts[params.window.ranks];
#pragma unroll 1
  for (int item = deal.first; item < entries * params.split.pieces.value; item += deal.step)
    deliver<Vector>(params, epoch, arrivals, list, item);

  // From the far end of the deal, where warps have the least to copy.
  const int from_end = deal.step - 1 - deal.first;
#pragma unroll 1
  for (int expert = from_end; expert < params.shape.local_experts; expert += deal.step)
    write_counts(params, epoch, arrivals, expert);
  if (from_end == 0 && lane_index() == 0) *params.handle.route_count = entries;
}

void launch_dispatch_recv(const Launcher& launcher, DispatchRecv params, int expected_routes) {
  // FP8 rows of the output are only 8-byte aligned where hidden is an odd multiple of 8.
  const bool wide = params.shape.value_bytes % sizeof(uint4) == 0;
  params.split = RowSplit(params.shape.value_bytes / (wide ? sizeof(uint4) : sizeof(uint2)));
  const Grid grid = Grid::for_items(std::max(expected_routes * params.split.pieces.value, launcher.max_sms),
                                    launcher.max_sms, std::max(kMinCopyWarps, params.window.ranks));
  launcher.launch(wide ? dispatch_recv<uint4> : dispatch_recv<uint2>, grid, params);
}

void preload_dispatch_recv() {
  preload(dispatch_recv<uint4>);
  preload(dispatch_recv<uint2>);
}

}  // namespace ll_ep::internode_ll
