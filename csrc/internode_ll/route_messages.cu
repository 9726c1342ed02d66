// Lists what a dispatch owes each remote peer, and gives the rows that will come back consecutive places.
#include "common/ptx.cuh"
#include "common/warp.cuh"
#include "internode_ll/kernels.h"

namespace ll_ep::internode_ll {

constexpr int kWarps = 8;

struct Sums {
  int before;
  int total;
};

__device__ __forceinline__ Sums sum_over_block(int value) {
  __shared__ int warp_totals[kWarps];
  const int inclusive = inclusive_sum(value);
  __syncthreads();
  if (lane_index() == kWarpSize - 1) warp_totals[warp_index()] = inclusive;
  __syncthreads();
  Sums sums{inclusive - value, 0};
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp < warp_index()) sums.before += warp_totals[warp];
    sums.total += warp_totals[warp];
  }
  return sums;
}

__device__ __forceinline__ uint32_t first_return_row_of(const RouteMessages& params, int peer) {
  const Window& window = params.window;
  const Shape& shape = params.shape;
  if (window.writer_region) return 0;
  int earlier_rows = 0;
  for (int index = threadIdx.x; index < params.tokens * shape.topk.value; index += blockDim.x) {
    const int expert = params.handle.sent[index].expert;
    if (expert >= 0 && expert < shape.experts.first_of(peer))
      earlier_rows += window.topology().is_remote[shape.experts.rank_of(expert)];
  }
  // Past the rows that same-node peers may write.
  return params.tokens * shape.topk.value + sum_over_block(earlier_rows).total;
}

__device__ __forceinline__ void write_picks(const RouteMessages& params, int peer, int token, Pick* picks) {
  const Shape& shape = params.shape;
  for (int k = 0; k < shape.topk.value; ++k) {
    const uint32_t index = token * shape.topk.value + k;
    const int expert = params.ids.narrow(params.ids.load(index));
    const bool theirs = shape.experts.contains(expert) && shape.experts.rank_of(expert) == peer;
    picks[k] = {static_cast<int16_t>(theirs ? expert : -1), static_cast<uint16_t>(token),
                theirs ? params.weights[index] : 0.0f};
  }
}

// Of the choices that name the same expert as choice k, which is the first of them.
__device__ __forceinline__ float total_weight(const Pick* choices, int k, int topk) {
  float total = choices[k].weight;
  for (int later = k + 1; later < topk; ++later)
    if (choices[later].expert == choices[k].expert) total = __fadd_rn(total, choices[later].weight);
  return total;
}

// A thread takes a token.
__device__ __forceinline__ void address(const RouteMessages& params, int peer, PackedMessage& message) {
  const Shape& shape = params.shape;
  const int topk = shape.topk.value;
  const int first_expert = shape.experts.first_of(peer);
  const unsigned experts = shape.experts.first_of(peer + 1) - first_expert;
  const uint32_t first_return_row = first_return_row_of(params, peer);
  int* const counts = reinterpret_cast<int*>(message.routing());
  if (!shape.is_token_major())
    for (unsigned expert = threadIdx.x; expert < experts; expert += blockDim.x) counts[expert] = 0;

  uint32_t entries = 0, rows = 0;
  for (int token = threadIdx.x; token - static_cast<int>(threadIdx.x) < params.tokens; token += blockDim.x) {
    Sent* const sent = params.handle.sent + token * topk;
    unsigned theirs = 0;
    if (token < params.tokens)
      for (int k = 0; k < topk; ++k)
        theirs |= unsigned{static_cast<unsigned>(sent[k].expert - first_expert) < experts} << k;
    // Rows count in the high half, and entries in the low.
    const Sums sums = sum_over_block((theirs != 0) << 16 | __popc(theirs));
    const uint32_t row = rows + (sums.before >> 16);
    uint32_t position = entries + (sums.before & 0xffff);
    if (theirs) message.tokens(shape)[row] = token;
    for (uint16_t terms = __popc(theirs), place = 0; theirs; theirs &= theirs - 1, ++position, ++place) {
      const int k = __ffs(theirs) - 1;
      Sent& each = sent[k];
      each.return_row = first_return_row + position;
      if (shape.is_weighted) {
        each.return_row = place ? Sent::kSummed : first_return_row + row;
        shape.weighted_entry(message.routing(), position).summand = {
            total_weight(params.handle.choices + token * topk, k, topk), terms, place};
      }
      if (shape.is_token_major()) {
        write_picks(params, peer, token, reinterpret_cast<Pick*>(message.routing()) + row * topk);
      } else {
        shape.entry(message.routing(), position) =
            Entry::for_remote(token, each.place, each.expert - first_expert, row);
        atomicAdd(&counts[each.expert - first_expert], 1);
      }
    }
    rows += sums.total >> 16;
    entries += sums.total & 0xffff;
  }
  if (threadIdx.x == 0)
    message.entries = shape.is_token_major() ? rows : entries, message.rows = rows,
    message.first_return_row = first_return_row;
}

__global__ void __launch_bounds__(kWarps* kWarpSize, 1)
    route_messages(const __grid_constant__ RouteMessages params) {
  ptx::follow_previous_kernel();
  for (int remote_index = blockIdx.x; remote_index < params.network.remote_peers; remote_index += gridDim.x)
    address(params, params.window.topology().remote_peers[remote_index], params.outbox[remote_index]);
}

void launch_route_messages(const Launcher& launcher, const RouteMessages& params) {
  launcher.launch(route_messages, Grid::of(std::min(params.network.remote_peers, launcher.max_sms), kWarps),
                  params);
}

void preload_route_messages() { preload(route_messages); }

}  // namespace ll_ep::internode_ll
