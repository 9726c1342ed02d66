#include "internode_ll/combine_recv.cuh"

namespace ll_ep::internode_ll {

constexpr int kMaxNarrowWarps = 8;

template <typename Rows, Returned kReturned>
__global__ void __launch_bounds__(Rows::kInCells ? kFlaggedWarps * kWarpSize : kMaxThreads, 1)
    combine_recv(const __grid_constant__ CombineRecv params) {
  if constexpr (!Rows::kInCells || kHasFlags) receive_combine<Rows, kReturned, SentBefore<kCombine>>(params);
}

template <typename Rows>
using AsStamped = Rows;

template <template <typename> class As, typename Vector, Returned kReturned>
auto expert_major_kernel_for(Format format) {
  if (format == Format::kFp8) return combine_recv<As<EncodedRows<Fp8Vector>>, kReturned>;
  if (format == Format::kLogfmt) return combine_recv<As<EncodedRows<LogfmtVector>>, kReturned>;
  return combine_recv<As<PlainRows<Vector, Bf16Pair>>, kReturned>;
}

template <template <typename> class As, typename Vector>
auto kernel_of_kind(Format format, Returned returned) {
  if (returned == Returned::kPerExpert)
    return expert_major_kernel_for<As, Vector, Returned::kPerExpert>(format);
  if (returned != Returned::kPerRank)
    return expert_major_kernel_for<As, Vector, Returned::kPerRankWeightedAtDispatch>(format);
  return format == Format::kFp16 ? combine_recv<As<PlainRows<Vector, Fp16Pair>>, Returned::kPerRank>
                                 : combine_recv<As<PlainRows<Vector, Bf16Pair>>, Returned::kPerRank>;
}

static int chunks_of(const Shape& shape, int vector_bytes) {
  return ceil_div(shape.hidden * sizeof(uint16_t), vector_bytes * kWarpSize);
}

// While SMs are to spare, narrow vectors shorten each warp's arithmetic.
bool sums_narrow_vectors(const CombineRecv& params, int max_sms) {
  return !params.shape.has_scales() &&
         params.tokens * chunks_of(params.shape, sizeof(uint32_t)) <= kMaxNarrowWarps * max_sms;
}

Grid size_combine_recv(CombineRecv& params, int max_sms, bool is_narrow, bool has_flags) {
  params.chunks = Divisor(chunks_of(params.shape, is_narrow ? sizeof(uint32_t) : sizeof(uint4)));
  return Grid(params.tokens * params.chunks.value, max_sms, (has_flags ? 1 : params.window.ranks) + 1);
}

static auto combine_recv_for(Format format, Returned returned, bool has_flags, bool is_narrow) {
  if (has_flags)
    return (is_narrow ? kernel_of_kind<FlaggedRows, uint32_t> : kernel_of_kind<FlaggedRows, uint4>)(format,
                                                                                                    returned);
  return (is_narrow ? kernel_of_kind<AsStamped, uint32_t> : kernel_of_kind<AsStamped, uint4>)(format,
                                                                                              returned);
}

void launch_combine_recv(const Launcher& launcher, CombineRecv params, Expected expected) {
  const bool is_narrow = sums_narrow_vectors(params, launcher.max_sms);
  Grid grid = size_combine_recv(params, launcher.max_sms, is_narrow, expected.has_flags);
  if (expected.has_flags) grid.warps = std::min(grid.warps, kFlaggedWarps);
  launcher.launch(
      combine_recv_for(params.shape.format, returned_by(params.shape), expected.has_flags, is_narrow), grid,
      params);
}

void preload_combine_recv() {
  for (const Format format : {Format::kBf16, Format::kFp16, Format::kFp8, Format::kLogfmt}) {
    for (const Returned returned :
         {Returned::kPerExpert, Returned::kPerRank, Returned::kPerRankWeightedAtDispatch}) {
      for (const bool has_flags : {false, true})
        for (const bool is_narrow : {false, true})
          preload(combine_recv_for(format, returned, has_flags, is_narrow));
    }
  }
}

}  // namespace ll_ep::internode_ll
