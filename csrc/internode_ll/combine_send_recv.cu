#include "internode_ll/combine_recv.cuh"
#include "internode_ll/combine_send.cuh"

namespace ll_ep::internode_ll {

template <typename Vector, typename Pair, Returned kReturned, bool kInPlace = false>
__global__ void __launch_bounds__(kOneKernelWarps* kWarpSize, 1)
    combine_send_recv(const __grid_constant__ SendRecv<CombineSend, CombineRecv> params) {
  using Rows = std::conditional_t<kReturned == Returned::kPerRankWeightedAtDispatch, WeightedSum, SingleRow>;
  if constexpr (kHasFlags) {
    if (blockIdx.y == 0)
      return send_combine<Unchanged, Rows, kInPlace, false, Delivery::kFlagsInOneKernel>(params.send);
    receive_combine<FlaggedRows<PlainRows<Vector, Pair>>, kReturned, SentAlongside<kCombine>>(params.receive);
  }
}

template <typename Vector, bool kInPlace>
auto token_major_combine_for(Format format) {
  return format == Format::kFp16 ? combine_send_recv<Vector, Fp16Pair, Returned::kPerRank, kInPlace>
                                 : combine_send_recv<Vector, Bf16Pair, Returned::kPerRank, kInPlace>;
}

template <typename Vector>
auto combine_send_recv_for(Format format, Returned returned, bool is_in_place) {
  if (returned == Returned::kPerExpert) return combine_send_recv<Vector, Bf16Pair, Returned::kPerExpert>;
  if (returned != Returned::kPerRank)
    return combine_send_recv<Vector, Bf16Pair, Returned::kPerRankWeightedAtDispatch>;
  return is_in_place ? token_major_combine_for<Vector, true>(format)
                     : token_major_combine_for<Vector, false>(format);
}

// The sums are written while other blocks still read the experts' rows.
static bool overwrites_rows(const CombineSend& send, const CombineRecv& receive) {
  const Shape& shape = send.shape;
  const size_t row_bytes = shape.hidden * sizeof(uint16_t);
  const uint4* const last_row = send.x.row({std::max(shape.local_experts, 1u) - 1, shape.expert_rows - 1});
  return receive.out < reinterpret_cast<const char*>(last_row) + row_bytes &&
         reinterpret_cast<const char*>(send.x.data) < receive.out + receive.tokens * row_bytes;
}

bool launch_combine_send_recv(const Launcher& launcher, SendRecv<CombineSend, CombineRecv> params,
                              Expected expected) {
  const Shape& shape = params.send.shape;
  const bool is_narrow = sums_narrow_vectors(params.receive, launcher.max_sms);
  const auto kernel =
      (is_narrow ? combine_send_recv_for<uint32_t>
                 : combine_send_recv_for<uint4>)(shape.format, returned_by(shape), shape.is_in_place);
  return !shape.has_scales() && !overwrites_rows(params.send, params.receive) &&
         launch_as_one_kernel(launcher, kernel, params, expected, [&](int blocks) {
           return std::pair(size_combine_send(params.send, blocks, expected),
                            size_combine_recv(params.receive, blocks, is_narrow, true));
         });
}

void preload_combine_send_recv() {
  for (const Returned returned :
       {Returned::kPerExpert, Returned::kPerRank, Returned::kPerRankWeightedAtDispatch})
    for (const Format format : {Format::kBf16, Format::kFp16})
      for (const bool is_in_place : {false, true})
        for (const auto kernel_for : {combine_send_recv_for<uint32_t>, combine_send_recv_for<uint4>})
          preload(kernel_for(format, returned, is_in_place));
}

}  // namespace ll_ep::internode_ll
