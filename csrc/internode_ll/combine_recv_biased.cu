// A token-major combine whose sums start from the caller's biases.
#include "internode_ll/combine_recv.cuh"

namespace ll_ep::internode_ll {

struct Biases {
  const BiasedCombineRecv& params;

  template <typename Rows, int kPairs>
  __device__ __forceinline__ void add(const Column<Rows>& column, float2 (&sums)[kPairs]) const {
#pragma unroll
    for (const uint4* const bias : params.biases) {
      if (!bias || !column.is_in_row) continue;
      const uint4 values = bias[column.out - reinterpret_cast<uint4*>(params.out)];
      const uint32_t pairs[kPairs] = {values.x, values.y, values.z, values.w};
#pragma unroll
      for (int i = 0; i < kPairs; ++i) sums[i] = add_product(sums[i], Rows::Pair::unpack(pairs[i]), 1.0f);
    }
  }
};

template <typename Rows>
__global__ void __launch_bounds__(kFlaggedWarps* kWarpSize, 1)
    combine_recv_biased(const __grid_constant__ BiasedCombineRecv params) {
  if constexpr (!Rows::kInCells || kHasFlags)
    receive_combine<Rows, Returned::kPerRank, SentBefore<kCombine>>(params, Biases{params});
}

template <typename Pair>
auto combine_recv_biased_for(bool has_flags) {
  using Rows = PlainRows<uint4, Pair>;
  return has_flags ? combine_recv_biased<FlaggedRows<Rows>> : combine_recv_biased<Rows>;
}

void launch_combine_recv_biased(const Launcher& launcher, BiasedCombineRecv params, Expected expected) {
  Grid grid = size_combine_recv(params, launcher.max_sms, false, expected.has_flags);
  grid.warps = std::min(grid.warps, kFlaggedWarps);
  const auto kernel_for = params.shape.format == Format::kFp16 ? combine_recv_biased_for<Fp16Pair>
                                                               : combine_recv_biased_for<Bf16Pair>;
  launcher.launch(kernel_for(expected.has_flags), grid, params);
}

void preload_combine_recv_biased() {
  for (const auto kernel_for : {combine_recv_biased_for<Fp16Pair>, combine_recv_biased_for<Bf16Pair>})
    for (const bool has_flags : {false, true}) preload(kernel_for(has_flags));
}

}  // namespace ll_ep::internode_ll
