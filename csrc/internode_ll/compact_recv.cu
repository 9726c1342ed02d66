#include "internode_ll/compact_recv.cuh"

namespace ll_ep::internode_ll {

template <typename Vector, Sources kSources, bool kOwnFlags = false>
__global__ void __launch_bounds__((kOwnFlags ? kFlaggedWarps : kRoomyWarps) * kWarpSize, 1)
    compact_recv(const __grid_constant__ CompactRecv params) {
  if constexpr (!kOwnFlags || kHasFlags)
    receive_compact<Vector, kSources, SentBefore<kDispatch>, kOwnFlags>(params);
}

static auto compact_recv_for(int vector_bytes, bool is_plain, bool has_flags) {
  if (vector_bytes != sizeof(uint4)) return compact_recv<uint2, Sources::kWithoutFlags>;
  if (!is_plain) return compact_recv<uint4, Sources::kAny>;
  return has_flags ? compact_recv<uint4, Sources::kPlain, true> : compact_recv<uint4, Sources::kPlain>;
}

int compact_index_bytes(const CompactRecv& params) {
  return CompactIndex::words_for(params) * sizeof(uint32_t);
}

Grid size_compact_recv(CompactRecv& params, int max_sms, Expected expected) {
  const Shape& shape = params.shape;
  params.split = shape.split_values();
  params.flagged_split = RowSplit(params.split.vectors, kFlaggedVectorsPerLane);
  params.ranks = Divisor(params.window.ranks), params.token_rows = Divisor(shape.expert_rows);
  params.pick_bits = 0;
  while (1 << params.pick_bits < shape.topk.value) ++params.pick_bits;
  // Each block reads all picks, so there are no more than the most tokens can use.
  const int most_items = shape.expert_rows * params.flagged_split.pieces.value;
  Grid grid = Grid::of(std::min(max_sms, ceil_div(most_items, kRun)), kFlaggedWarps);
  grid.items = expected.routes * (expected.has_flags ? params.flagged_split : params.split).pieces.value;
  // With few tokens, the warps that copy mark nothing, and so have their loads under way meanwhile.
  const bool is_busy = !expected.has_flags && grid.items > grid.blocks * Grid::kBusyWarps;
  if (is_busy) grid.warps = kRoomyWarps;
  params.marking_warps = std::max((is_busy ? kRoomyWarps : Grid::kBusyWarps) / params.window.ranks, 1);
  grid.shared_bytes = compact_index_bytes(params);
  return grid;
}

void launch_compact_recv(const Launcher& launcher, CompactRecv params, Expected expected) {
  const Grid grid = size_compact_recv(params, launcher.max_sms, expected);
  launcher.launch(
      compact_recv_for(params.shape.vector_bytes(), has_plain_sources(params), expected.has_flags), grid,
      params);
}

void preload_compact_recv() {
  for (const int vector_bytes : {16, 8})
    for (const bool is_plain : {false, true})
      for (const bool has_flags : {false, true})
        preload(compact_recv_for(vector_bytes, is_plain, has_flags), kMostCompactIndexBytes);
}

}  // namespace ll_ep::internode_ll
