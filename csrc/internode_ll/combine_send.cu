#include "internode_ll/combine_send.cuh"

namespace ll_ep::internode_ll {

template <typename Encoded, typename Rows, Delivery kDelivery, bool kInPlace = false,
          bool kMayHaveHook = true>
__global__ void __launch_bounds__(kIsPlain<Encoded, Rows> ? kMaxThreads : kWarpsToReady<Rows> * kWarpSize, 1)
    combine_send(const __grid_constant__ CombineSend params) {
  if constexpr (kIsBuilt<kDelivery>) send_combine<Encoded, Rows, kInPlace, kMayHaveHook, kDelivery>(params);
}

template <Delivery kDelivery>
auto combine_send_for(Format format, bool is_weighted) {
  return by_combine_kind(format, is_weighted, [](auto encoded, auto rows) {
    return combine_send<decltype(encoded), decltype(rows), kDelivery>;
  });
}

template <Delivery kDelivery>
auto kernel_for_call(const CombineSend& params) {
  const Shape& shape = params.shape;
  if (shape.is_in_place) return combine_send<Unchanged, SingleRow, kDelivery, true>;
  if constexpr (kDelivery == Delivery::kStamps)
    if (!shape.readies_returned_rows() && !params.pending_vectors)
      return combine_send<Unchanged, SingleRow, kDelivery, false, false>;
  return combine_send_for<kDelivery>(shape.format, shape.is_weighted);
}

Grid size_combine_send(CombineSend& params, int max_sms, Expected expected) {
  // Peers may have far more tokens than this rank.
  const int blocks = params.working_blocks = max_working_blocks(max_sms, expected.has_flags);
  // While warps are to spare, short pieces shorten each one's arithmetic.
  const int runs =
      std::min(expected.routes, 1 << 20) * ceil_div(params.shape.hidden, kBf16PerVector * kWarpSize);
  const int for_sums =
      std::clamp(ceil_div(runs, blocks * (kSummingWarps - kRun)), 2, RowSplit::kVectorsPerLane);
  complete(params, params.shape.is_weighted ? for_sums : RowSplit::kVectorsPerLane);
  const int peer_warps = ceil_div(params.window.ranks, kWarpSize);
  Grid grid(expected.routes * params.split.pieces.value, blocks, peer_warps);
  grid.blocks = with_courier(blocks, max_sms, expected.has_flags);
  grid.widen_to(std::max(kMinCopyWarps, peer_warps + 1));
  if (params.shape.readies_returned_rows())
    grid.warps = std::min(grid.warps, warps_to_ready(params.shape.is_weighted));
  return grid;
}

void launch_combine_send(const Launcher& launcher, CombineSend params, Expected expected) {
  const Grid grid = size_combine_send(params, launcher.max_sms, expected);
  const auto kernel_for =
      expected.has_flags ? kernel_for_call<Delivery::kFlags> : kernel_for_call<Delivery::kStamps>;
  launcher.launch(kernel_for(params), grid, params);
}

void preload_combine_send() {
  preload_each_combine_kind(combine_send_for<Delivery::kStamps>);
  preload_each_combine_kind(combine_send_for<Delivery::kFlags>);
  preload(combine_send<Unchanged, SingleRow, Delivery::kStamps, true>);
  preload(combine_send<Unchanged, SingleRow, Delivery::kFlags, true>);
  preload(combine_send<Unchanged, SingleRow, Delivery::kStamps, false, false>);
}

}  // namespace ll_ep::internode_ll
