// Token-major dispatch: puts token t of rank r at row r * cap + t, and records the way back.
#include "internode_ll/entry_list.cuh"

namespace ll_ep::internode_ll {

__device__ __forceinline__ void write_pick(const TokenRecv& params, uint32_t index, Pick pick) {
  if (params.wide_ids) {
    static_cast<int64_t*>(params.ids)[index] = pick.expert;
  } else {
    static_cast<int*>(params.ids)[index] = pick.expert;
  }
  params.weights[index] = pick.weight;
}

// Here every token of a source is an entry, whether or not its row came.
template <typename Vector>
__device__ __forceinline__ void deliver_token(const TokenRecv& params, int slot, const EntryList& list,
                                              int item) {
  const Window& window = params.window;
  const Shape& shape = params.shape;
  const uint32_t topk = shape.topk.value;
  const uint32_t index = params.split.pieces.quotient(item);
  const uint32_t piece = params.split.pieces.remainder(item);
  const uint32_t source = list.source_of(index, window.ranks);
  const uint32_t token = index - list.starts[source];
  const Lines inbox = window.inbox(slot, source);
  const Pick pick =
      lane_index() < topk ? advance<Pick>(window.base, inbox)[token * topk + lane_index()] : Pick{-1};
  const unsigned ours = __ballot_sync(kAllLanes, pick.expert >= 0);

  const uint32_t output_row = source * params.cap.value + token;
  if (piece == 0 && lane_index() < topk) write_pick(params, output_row * topk + lane_index(), pick);
  // Combine skips a route that is out of bounds.
  if (piece == 0 && lane_index() == 0)
    params.handle.routes[index] = {0, output_row, ours ? source : kMaxRanks, token * topk + __ffs(ours) - 1};
  if (!ours) return;

  const char* row = advance(window.base, inbox + shape.rows_offset + token * shape.row_size);
  RowPiece<Vector> values;
  values.load(row, params.split, piece);
#pragma unroll 1
  for (uint32_t word = piece * kWarpSize + lane_index(); word < shape.scale_words;
       word += params.split.pieces.value * kWarpSize)
    params.scales[uint64_t{output_row} * shape.scale_words + word] =
        reinterpret_cast<const uint32_t*>(row + shape.scales_offset)[word];
  values.store(params.values + uint64_t{output_row} * shape.value_bytes);
}

__device__ __forceinline__ void blank_rows_past_the_tokens(const TokenRecv& params, const EntryList& list) {
  const Divisor& topk = params.shape.topk;
#pragma unroll 1
  for (uint32_t index = blockIdx.x * blockDim.x + threadIdx.x; index < params.shape.expert_rows * topk.value;
       index += gridDim.x * blockDim.x) {
    const int row = topk.quotient(index);
    const int source = params.cap.quotient(row);
    if (params.cap.remainder(row) >= list.starts[source + 1] - list.starts[source])
      write_pick(params, index, {-1, 0.0f});
  }
}

template <typename Vector>
__global__ void __launch_bounds__(kMaxThreads, 1) token_recv(const __grid_constant__ TokenRecv params) {
  __shared__ EntryList list;
  const Epoch epoch = list_entries(params.window, params.shape, params.handle, {}, list);
  const Deal deal(gridDim.x);
  __syncthreads();

  const uint32_t entries = list.starts[params.window.ranks];
#pragma unroll 1
  for (int item = deal.first; item < entries * params.split.pieces.value; item += deal.step)
    deliver_token<Vector>(params, slot_of(epoch), list, item);
  blank_rows_past_the_tokens(params, list);
  if (blockIdx.x == 0 && threadIdx.x == 0) *params.handle.route_count = entries;
  mark_drained<kDispatch>(params.window, epoch);
}

void launch_token_recv(const Launcher& launcher, TokenRecv params, int expected_routes) {
  params.split = params.shape.split_values();
  params.cap = Divisor(params.shape.expert_rows / params.window.ranks);
  const Grid grid = grid_for_receive(launcher, params.window, expected_routes * params.split.pieces.value);
  launcher.launch(params.shape.has_wide_rows() ? token_recv<uint4> : token_recv<uint2>, grid, params);
}

void preload_token_recv() {
  preload(token_recv<uint4>);
  preload(token_recv<uint2>);
}

}  // namespace ll_ep::internode_ll
