#include "internode_ll/dispatch_send.cuh"

namespace ll_ep::internode_ll {

// The least that is worth a block, since fences slow each other down.
constexpr int kChunksPerFence = 4;

template <typename Chunk, bool kWeighted, Delivery kDelivery>
__global__ void __launch_bounds__(kMaxThreads, 1) dispatch_send(const __grid_constant__ DispatchSend params) {
  if constexpr (kIsBuilt<kDelivery>) send_dispatch<Chunk, kWeighted, kDelivery>(params);
}

template <bool kWeighted, Delivery kDelivery>
auto dispatch_send_for(Format format) {
  if (format == Format::kBf16) return dispatch_send<Bf16Chunk, kWeighted, kDelivery>;
  if (format == Format::kMxfp8) return dispatch_send<QuantisedChunk<Mxfp8>, kWeighted, kDelivery>;
  if (format == Format::kNvfp4) return dispatch_send<QuantisedChunk<Nvfp4>, kWeighted, kDelivery>;
  return dispatch_send<QuantisedChunk<Fp8>, kWeighted, kDelivery>;
}

static auto dispatch_send_for(Format format, bool is_weighted, bool has_flags) {
  if (has_flags)
    return (is_weighted ? dispatch_send_for<true, Delivery::kFlags>
                        : dispatch_send_for<false, Delivery::kFlags>)(format);
  return (is_weighted ? dispatch_send_for<true, Delivery::kStamps>
                      : dispatch_send_for<false, Delivery::kStamps>)(format);
}

static int power_of_two_from(int least) { return least == 1 ? 1 : 2 * power_of_two_from(ceil_div(least, 2)); }

Grid size_dispatch_send(DispatchSend& params, int max_sms, bool has_flags) {
  const Shape& shape = params.shape;
  params.chunks = Divisor(ceil_div(shape.hidden, kChunkValues));
  const int peer_warps = ceil_div(params.window.ranks, kWarpSize);
  const int chunks = params.tokens * params.chunks.value;
  const int max_token_blocks = max_working_blocks(max_sms, has_flags) - 1;
  Grid grid(chunks, std::clamp(ceil_div(chunks, kChunksPerFence), 1, max_token_blocks), peer_warps);
  params.token_lanes = shape.is_weighted ? Divisor(power_of_two_from(shape.topk.value)) : shape.topk;
  const int tile_ids = std::min(params.tokens, Tally::kTileTokens) * params.token_lanes.value;
  grid.widen_to(peer_warps +
                std::max(ceil_div(tile_ids, kWarpSize), 1 + ceil_div(shape.experts.count, kWarpSize)));
  params.token_blocks = grid.blocks;
  grid.blocks = with_courier(params.token_blocks + 1, max_sms, has_flags);
  grid.shared_bytes = shape.experts.count * kTallyBytesPerExpert;
  return grid;
}

void launch_dispatch_send(const Launcher& launcher, DispatchSend params, bool has_flags) {
  const Grid grid = size_dispatch_send(params, launcher.max_sms, has_flags);
  launcher.launch(dispatch_send_for(params.shape.format, params.shape.is_weighted, has_flags), grid, params);
}

void preload_dispatch_send() {
  for (const Format format : {Format::kBf16, Format::kFp8, Format::kMxfp8, Format::kNvfp4})
    for (const bool is_weighted : {false, true})
      for (const bool has_flags : {false, true})
        preload(dispatch_send_for(format, is_weighted, has_flags), kMaxExperts * kTallyBytesPerExpert);
}

}  // namespace ll_ep::internode_ll
