#include "internode_ll/token_send.cuh"

namespace ll_ep::internode_ll {

template <typename Rows, Delivery kDelivery>
__global__ void __launch_bounds__(kRoomyWarps* kWarpSize, 1)
    token_send(const __grid_constant__ TokenSend params) {
  if constexpr (kIsBuilt<kDelivery>) send_token_major<Rows, kDelivery>(params);
}

template <Delivery kDelivery>
auto token_send_for(Format format) {
  if (format == Format::kMxfp8) return token_send<QuantisedRows<Mxfp8, kDelivery>, kDelivery>;
  if (format == Format::kNvfp4) return token_send<QuantisedRows<Nvfp4, kDelivery>, kDelivery>;
  if (is_quantised_in_send(format)) return token_send<QuantisedRows<Fp8, kDelivery>, kDelivery>;
  return token_send<UnchangedRows<uint4, kDelivery>, kDelivery>;
}

static auto token_send_for(Format format, int vector_bytes, bool has_flags) {
  if (has_flags) return token_send_for<Delivery::kFlags>(format);
  if (is_quantised_in_send(format) || vector_bytes == sizeof(uint4))
    return token_send_for<Delivery::kStamps>(format);
  return token_send<UnchangedRows<uint2, Delivery::kStamps>, Delivery::kStamps>;
}

Grid size_token_send(TokenSend& params, int max_sms, bool has_flags) {
  constexpr int kBlanksPerWarp = 4 * kWarpSize;
  const Shape& shape = params.shape;
  params.split = shape.split_values();
  if (has_flags) params.split = RowSplit(params.split.vectors, kFlaggedVectorsPerLane);
  const int row_parts = is_quantised_in_send(shape.format) ? ceil_div(shape.hidden, kChunkValues)
                                                           : params.split.pieces.value + shape.has_scales();
  params.parts = Divisor(row_parts + 1);
  const int blanking_warps = ceil_div(shape.expert_rows * shape.topk.value, kBlanksPerWarp);
  Grid grid(std::max(params.tokens * params.parts.value, blanking_warps),
            max_working_blocks(max_sms, has_flags), ceil_div(params.window.ranks, kWarpSize));
  grid.warps = std::min(grid.warps, kRoomyWarps);
  params.working_blocks = grid.blocks;
  grid.blocks = with_courier(grid.blocks, max_sms, has_flags);
  return grid;
}

void launch_token_send(const Launcher& launcher, TokenSend params, bool has_flags) {
  const Grid grid = size_token_send(params, launcher.max_sms, has_flags);
  launcher.launch(token_send_for(params.shape.format, params.shape.vector_bytes(), has_flags), grid, params);
}

void preload_token_send() {
  for (const Format format : {Format::kBf16, Format::kFp8, Format::kMxfp8, Format::kNvfp4})
    for (const bool has_flags : {false, true}) preload(token_send_for(format, sizeof(uint4), has_flags));
  preload(token_send_for(Format::kGiven, sizeof(uint2), false));
}

}  // namespace ll_ep::internode_ll
