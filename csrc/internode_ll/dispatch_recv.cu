#include "internode_ll/dispatch_recv.cuh"

namespace ll_ep::internode_ll {

// The rarer ways take more registers.
constexpr int most_warps(bool plain, bool has_flags) {
  return !plain ? Grid::kLoneWarps : has_flags ? kFlaggedWarps : kRoomyWarps;
}

template <Sources kSources, bool kOwnFlags>
constexpr int kMostThreads = most_warps(kSources == Sources::kPlain, kOwnFlags) * kWarpSize;

template <typename Vector, Sources kSources, bool kWeighted, bool kOwnFlags = false>
__global__ void __launch_bounds__((kMostThreads<kSources, kOwnFlags>), 1)
    dispatch_recv(const __grid_constant__ DispatchRecv params) {
  using Layout = ToExperts<Vector, kSources, kWeighted>;
  if constexpr (!kOwnFlags || kHasFlags)
    receive_entries<Layout, kSources, SentBefore<kDispatch>, kOwnFlags>(params);
}

template <bool kWeighted>
auto dispatch_recv_for(int vector_bytes, bool plain, bool has_flags) {
  if (plain && has_flags) return dispatch_recv<uint4, Sources::kPlain, kWeighted, true>;
  if (plain) return dispatch_recv<uint4, Sources::kPlain, kWeighted>;
  if (vector_bytes == sizeof(uint4)) return dispatch_recv<uint4, Sources::kAny, kWeighted>;
  return vector_bytes == sizeof(uint2) ? dispatch_recv<uint2, Sources::kWithoutFlags, kWeighted>
                                       : dispatch_recv<uint32_t, Sources::kWithoutFlags, kWeighted>;
}

Grid size_dispatch_recv(DispatchRecv& params, int max_sms, Expected expected) {
  params.split = params.shape.split_values();
  params.flagged_split = RowSplit(params.split.vectors, kFlaggedVectorsPerLane);
  const RowSplit& split = expected.has_flags ? params.flagged_split : params.split;
  return grid_for_receive(max_sms, params.window, expected.routes * split.pieces.value, expected.has_flags);
}

void launch_dispatch_recv(const Launcher& launcher, DispatchRecv params, Expected expected) {
  Grid grid = size_dispatch_recv(params, launcher.max_sms, expected);
  grid.warps = std::min(grid.warps, most_warps(is_plain(params), expected.has_flags));
  const auto kernel_for = params.shape.is_weighted ? dispatch_recv_for<true> : dispatch_recv_for<false>;
  launcher.launch(kernel_for(params.shape.vector_bytes(), is_plain(params), expected.has_flags), grid,
                  params);
}

void preload_dispatch_recv() {
  for (const auto kernel_for : {dispatch_recv_for<false>, dispatch_recv_for<true>}) {
    for (const int vector_bytes : {16, 8, 4}) preload(kernel_for(vector_bytes, false, false));
    for (const bool has_flags : {false, true}) preload(kernel_for(sizeof(uint4), true, has_flags));
  }
}

}  // namespace ll_ep::internode_ll
