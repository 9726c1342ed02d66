// Encodes each token once and writes it once to every rank that holds one of its experts.
#include "common/formats.cuh"
#include "internode_ll/routing.cuh"

namespace ll_ep::internode_ll {

template <typename Chunk>
__device__ __forceinline__ void send_tokens(const DispatchSend& params, Send& send) {
  const Window& window = params.window;
  const Shape& shape = params.shape;
  const Deal deal(blockIdx.x - 1, gridDim.x - 1);
  const int items = params.tokens * params.chunks.value;

  Chunk chunk;
  int64_t id;
  const auto load = [&](int item) {
    if (item >= items) return;
    const int token = params.chunks.quotient(item);
    chunk.load(params.x + token * params.token_stride, params.chunks.remainder(item), shape.hidden);
    id = lane_index() < shape.topk.value ? params.ids[token * shape.topk.value + lane_index()] : -1;
  };

  load(deal.first);
  open_send<kDispatch>(window, send);
  char* const rows = window.inbox(send.epoch, window.rank) + shape.rows_offset;

#pragma unroll 1
  for (int item = deal.first; item < items; item += deal.step) {
    const int peer = shape.experts.contains(id) ? shape.experts.home(static_cast<int>(id)).rank : -1;
    const bool first_for_peer = (__match_any_sync(kAllLanes, peer) & lanes_below()) == 0;
    unsigned targets = __ballot_sync(kAllLanes, first_for_peer && peer >= 0 && send.live[peer]);
    chunk.encode(shape.format, shape.hidden);
    char* const row = rows + int64_t{params.chunks.quotient(item)} * shape.row_bytes;
    for (; targets; targets &= targets - 1) {
      const int target = __shfl_sync(kAllLanes, peer, __ffs(targets) - 1);
      chunk.store(on_peer(window, target, row), shape.hidden, shape.scales_offset);
    }
    load(item + deal.step);
  }
}

template <typename Chunk>
__global__ void __launch_bounds__(kMaxThreads, 1) dispatch_send(const __grid_constant__ DispatchSend params) {
  __shared__ Send send;
  ptx::follow_previous_kernel();
  if (blockIdx.x == 0) {
    send_routing(params, send);
  } else {
    send_tokens<Chunk>(params, send);
  }
  close_send<kDispatch>(params.window, params.stamps, send);
}

void launch_dispatch_send(const Launcher& launcher, DispatchSend params) {
  const Shape& shape = params.shape;
  params.chunks = Divisor(ceil_div(shape.hidden, kChunkValues));
  const int tile_ids = std::min(params.tokens, Tally::kTileTokens) * shape.topk.value;
  const int routing_warps =
      ceil_div(std::max({tile_ids, shape.experts.count, params.window.ranks}), kWarpSize);
  const int max_token_blocks = std::min(launcher.max_sms, kStamps) - 1;
  Grid grid = Grid::for_items(params.tokens * params.chunks.value, max_token_blocks, routing_warps);
  grid.blocks += 1;
  grid.shared_bytes = shape.experts.count * Tally::kBytesPerExpert;
  params.stamps = StampSplit(grid.blocks);
  launcher.launch(shape.format == Format::kBf16 ? dispatch_send<Bf16Chunk> : dispatch_send<Fp8Chunk>, grid,
                  params);
}

void preload_dispatch_send() {
  preload(dispatch_send<Bf16Chunk>, kMaxExperts * Tally::kBytesPerExpert);
  preload(dispatch_send<Fp8Chunk>, kMaxExperts * Tally::kBytesPerExpert);
}

}  // namespace ll_ep::internode_ll
