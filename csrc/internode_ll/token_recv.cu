#include "internode_ll/token_recv.cuh"

namespace ll_ep::internode_ll {

template <typename Vector, Sources kSources, bool kOwnFlags = false>
__global__ void __launch_bounds__(kMaxThreads, 1) token_recv(const __grid_constant__ TokenRecv params) {
  using Layout = ToRows<Vector, kSources == Sources::kPlain>;
  if constexpr (!kOwnFlags || kHasFlags)
    receive_entries<Layout, kSources, SentBefore<kDispatch>, kOwnFlags>(params);
}

// NVFP4's global scales are compared only on the longer way.
static auto token_recv_for(Format format, int vector_bytes, bool is_in_place, bool has_flags) {
  if (has_flags && format != Format::kNvfp4)
    return is_in_place ? token_recv<InPlace, Sources::kPlain, true>
                       : token_recv<uint4, Sources::kPlain, true>;
  if (is_in_place) return token_recv<InPlace, Sources::kAny>;
  if (vector_bytes == sizeof(uint4)) return token_recv<uint4, Sources::kAny>;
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
  launcher.launch(token_recv_for(shape.format, shape.vector_bytes(), shape.is_in_place, expected.has_flags),
                  grid, params);
}

void preload_token_recv() {
  for (const int vector_bytes : {16, 8, 4})
    for (const bool is_in_place : {false, true})
      for (const bool has_flags : {false, true})
        preload(token_recv_for(Format::kBf16, vector_bytes, is_in_place, has_flags));
}

}  // namespace ll_ep::internode_ll
