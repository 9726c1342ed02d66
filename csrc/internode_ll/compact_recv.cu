#include "internode_ll/compact_recv.cuh"

namespace ll_ep::internode_ll {

constexpr int kCompactWarps = 16;

template <typename Vector, Sources kSources>
__global__ void __launch_bounds__(kCompactWarps* kWarpSize, 1)
    compact_recv(const __grid_constant__ CompactRecv params) {
  __shared__ Arrivals arrivals;
  arrivals.clear();
  if (warp_index() == params.window.ranks) ptx::fetch_parameters(params);
  ptx::follow_previous_kernel();
  const SentBefore<kDispatch> own_send(params.window, params.epoch);
  const EntryList<kSources> list = list_entries<kSources>(params, own_send, arrivals);
  const ToCompactRows<Vector, kSources> layout(params, list, own_send.epoch());
  if (layout.make_index() && layout.copy_rows()) return layout.finish();
  layout.spoil(params);
}

static auto compact_recv_for(int vector_bytes) {
  return vector_bytes == sizeof(uint4) ? compact_recv<uint4, Sources::kAny>
                                       : compact_recv<uint2, Sources::kWithoutFlags>;
}

int compact_index_bytes(const CompactRecv& params) {
  return CompactIndex::shared_bytes(params.shape.expert_rows, params.local_experts);
}

void launch_compact_recv(const Launcher& launcher, CompactRecv params) {
  params.split = params.shape.split_values();
  params.flagged_split = RowSplit(params.split.vectors, kFlaggedVectorsPerLane);
  // Each block reads all picks, so there are no more than the most tokens can use.
  const int most_items = params.shape.expert_rows * params.flagged_split.pieces.value;
  Grid grid = Grid::of(std::min(launcher.max_sms, ceil_div(most_items, kRun)), kCompactWarps);
  grid.shared_bytes = compact_index_bytes(params);
  launcher.launch(compact_recv_for(params.shape.vector_bytes()), grid, params);
}

void preload_compact_recv() {
  for (const int vector_bytes : {16, 8}) preload(compact_recv_for(vector_bytes), kMostCompactIndexBytes);
}

}  // namespace ll_ep::internode_ll
