#include "internode_ll/token_recv.cuh"

namespace ll_ep::internode_ll {

template <typename Vector, Sources kSources, bool kOwnFlags = false>
__global__ void __launch_bounds__(kMaxThreads, 1) token_recv(const __grid_constant__ TokenRecv params) {
  using Layout = ToRows<Vector, kSources>;
  if constexpr (!kOwnFlags || kHasFlags)
    receive_entries<Layout, kSources, SentBefore<kDispatch>, kOwnFlags>(params);
}

template <typename Vector>
auto token_recv_for(bool is_plain, bool has_flags) {
  if (!is_plain) return token_recv<Vector, Sources::kAny>;
  return has_flags ? token_recv<Vector, Sources::kPlain, true> : token_recv<Vector, Sources::kPlain>;
}

static auto token_recv_for(int vector_bytes, bool is_in_place, bool is_plain, bool has_flags) {
  if (is_in_place) return token_recv_for<InPlace>(is_plain, has_flags);
  if (vector_bytes == sizeof(uint4)) return token_recv_for<uint4>(is_plain, has_flags);
  return vector_bytes == sizeof(uint2) ? token_recv<uint2, Sources::kWithoutFlags>
                                       : token_recv<uint32_t, Sources::kWithoutFlags>;
}

Grid size_token_recv(TokenRecv& params, int max_sms, Expected expected) {
  const Shape& shape = params.shape;
  params.split = shape.is_in_place ? RowSplit(1) : shape.split_values();
  params.flagged_split = RowSplit(shape.split_values().vectors, kFlaggedVectorsPerLane);
  params.cap = Divisor(shape.expert_rows / params.window.ranks);
  const int pieces = (expected.has_flags ? params.flagged_split : params.split).pieces.value;
  Grid grid = grid_for_receive(max_sms, params.window, expected.routes * pieces, expected.has_flags);
  // Each block polls every peer, so there are no more than the most tokens can use.
  if (shape.is_in_place)
    grid.blocks = std::min(grid.blocks, ceil_div(std::min<int>(shape.expert_rows, 1 << 16) * pieces,
                                                 expected.has_flags ? kRun : kMinCopyWarps));
  return grid;
}

void launch_token_recv(const Launcher& launcher, TokenRecv params, Expected expected) {
  const Shape& shape = params.shape;
  const Grid grid = size_token_recv(params, launcher.max_sms, expected);
  launcher.launch(
      token_recv_for(shape.vector_bytes(), shape.is_in_place, has_plain_sources(params), expected.has_flags),
      grid, params);
}

void preload_token_recv() {
  for (const int vector_bytes : {16, 8, 4})
    for (const bool is_in_place : {false, true})
      for (const bool is_plain : {false, true})
        for (const bool has_flags : {false, true})
          preload(token_recv_for(vector_bytes, is_in_place, is_plain, has_flags));
}

}  // namespace ll_ep::internode_ll
