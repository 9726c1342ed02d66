// Sums each token's returned rows, weighted, in FP32 and in top-k order.
#include "common/formats.cuh"
#include "internode_ll/handshake.cuh"

namespace ll_ep::internode_ll {

constexpr int kSumValues = kBf16PerVector * kWarpSize;
constexpr int kRowsInFlight = 8;

// One of a token's top-k choices, in lane k.
struct Choice {
  int64_t id = -1;
  int sent_to = -1;
  float weight = 0;
};

__device__ __forceinline__ Choice load_choice(const CombineRecv& params, int item) {
  const int token = params.chunks.quotient(item);
  if (token >= params.tokens || lane_index() >= params.shape.topk.value) return {};
  const int index = token * params.shape.topk.value + lane_index();
  return {params.ids[index], params.handle.sent_to[index], params.weights[index]};
}

// The k at which this lane's expert returned its row, or -1. An expert chosen twice returned one.
__device__ __forceinline__ int find_row(const CombineRecv& params, Epoch epoch, const Arrivals& arrivals,
                                        int token, const Choice& choice) {
  int row = choice.id == choice.sent_to && choice.id != -1 ? lane_index() : -1;
  if (LL_EP_UNLIKELY(__any_sync(kAllLanes, choice.id != choice.sent_to))) {
#pragma unroll 1
    for (int k = 0; k < params.shape.topk.value; ++k)
      if (__shfl_sync(kAllLanes, choice.sent_to, k) == choice.id && choice.id != -1) row = k;
    if (row < 0 && choice.id != -1)
      report_bad_id(params.window, Phase::kCombineReceive, epoch, token, choice.id);
  }
  const bool returned = row >= 0 && params.shape.experts.contains(choice.id) &&
                        arrivals.has(params.shape.experts.home(static_cast<int>(choice.id)).rank);
  return returned ? row : -1;
}

// No fused multiply-add, so that the sum equals that of every other backend bit for bit.
__device__ __forceinline__ void accumulate(float (&sums)[kBf16PerVector], uint4 vector, float weight) {
  const uint32_t pairs[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int i = 0; i < kBf16PerVector / 2; ++i) {
    const float2 values = unpack_bf16(pairs[i]);
    sums[2 * i] = __fadd_rn(sums[2 * i], __fmul_rn(values.x, weight));
    sums[2 * i + 1] = __fadd_rn(sums[2 * i + 1], __fmul_rn(values.y, weight));
  }
}

__device__ __forceinline__ uint4 weighted_sum(const Shape& shape, const char* rows, bool in_row, int row,
                                              float weight) {
  float sums[kBf16PerVector] = {};
  // An absent row adds zero times zero, whatever its weight holds.
  if (row < 0) weight = 0;
#pragma unroll 1
  for (int first = 0; first < shape.topk.value; first += kRowsInFlight) {
    uint4 vectors[kRowsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const int k = __shfl_sync(kAllLanes, row, first + i);
      if (k >= 0 && in_row)
        vectors[i] = ptx::load_streaming(reinterpret_cast<const uint4*>(rows + k * shape.combine_row_bytes));
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i)
      accumulate(sums, vectors[i], __shfl_sync(kAllLanes, weight, first + i));
  }
  return {pack_bf16(sums[0], sums[1]), pack_bf16(sums[2], sums[3]), pack_bf16(sums[4], sums[5]),
          pack_bf16(sums[6], sums[7])};
}

__global__ void __launch_bounds__(kMaxThreads, 1) combine_recv(const __grid_constant__ CombineRecv params) {
  __shared__ Arrivals arrivals;
  const Shape& shape = params.shape;
  const Deal deal;
  ptx::follow_previous_kernel();
  const Epoch epoch = *params.epoch;
  const Header expected{shape.signature, static_cast<uint32_t>(*params.handle.epoch)};
  Choice choice = load_choice(params, deal.first);
  open_receive<kCombine>(params.window, epoch, expected, params.waited_ns, arrivals);

#pragma unroll 1
  for (int item = deal.first; item < params.tokens * params.chunks.value; item += deal.step) {
    const int token = params.chunks.quotient(item);
    const int value = params.chunks.remainder(item) * kSumValues + lane_index() * kBf16PerVector;
    const char* rows = params.window.combine_slot(epoch) +
                       int64_t{token * shape.topk.value} * shape.combine_row_bytes + 2 * value;
    const int row = find_row(params, epoch, arrivals, token, choice);
    const float weight = choice.weight;
    choice = load_choice(params, item + deal.step);
    const uint4 sum = weighted_sum(shape, rows, value < shape.hidden, row, weight);
    if (value < shape.hidden)
      *reinterpret_cast<uint4*>(params.out + 2 * (int64_t{token} * shape.hidden + value)) = sum;
  }
}

void launch_combine_recv(const Launcher& launcher, CombineRecv params) {
  params.chunks = Divisor(ceil_div(params.shape.hidden, kSumValues));
  const Grid grid =
      Grid::for_items(params.tokens * params.chunks.value, launcher.max_sms, params.window.ranks);
  launcher.launch(combine_recv, grid, params);
}

void preload_combine_recv() { preload(combine_recv); }

}  // namespace ll_ep::internode_ll
