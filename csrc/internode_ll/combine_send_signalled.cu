// Combine's send beside the experts' GEMM: each row leaves once the GEMM has signalled its block.
#include "internode_ll/returning.cuh"

namespace ll_ep::internode_ll {

constexpr uint32_t kNoRoute = ~0u;

__device__ __forceinline__ bool wait_for_signal(const CombineSend& params, Epoch epoch, uint32_t index) {
  const RowSignals& signals = params.signals;
  for (Deadline deadline;
       !__all_sync(kAllLanes, ptx::acquire_between_kernels(signals.counters + index) >= signals.threshold);) {
    if (__all_sync(kAllLanes, deadline.pause(params.window))) continue;
    if (lane_index() == 0)
      publish(params.window, params.window.report->no_signal,
              {Cause::kNoSignal, Phase::kCombineSend, epoch, index, signals.threshold});
    return false;
  }
  return true;
}

// A lane holds a route. The warp takes them in the order of their signals, in which a GEMM tends to finish.
template <typename Encoded, typename Rows>
__device__ __forceinline__ bool return_rows(const CombineSend& params, const Send& send, uint32_t index,
                                            bool exists) {
  uint32_t signal = kNoRoute;
  if (exists && is_in_bounds(params, params.handle.routes[index]))
    signal = params.signals.index_of(params.handle.routes[index]);
  for (uint32_t next; (next = __reduce_min_sync(kAllLanes, signal)) != kNoRoute;) {
    const int holder = __ffs(__ballot_sync(kAllLanes, signal == next)) - 1;
    if (lane_index() == holder) signal = kNoRoute;
    Rows rows;
    rows.fetch(params, __shfl_sync(kAllLanes, index, holder));
    if (!rows.open(params)) continue;
    const auto is_written = [&](const Route& route) {
      return wait_for_signal(params, send.epoch, params.signals.index_of(route));
    };
    if (!rows.holds_for_each_route(is_written)) return false;
#pragma unroll 1
    for (int each = 0; each < params.split.pieces.value; ++each) {
      typename Rows::Piece piece;
      if (rows.load(params, each, piece)) return_piece<Encoded, Rows>(params, send, rows.route(), piece);
    }
  }
  return true;
}

template <typename Encoded, typename Rows>
__global__ void __launch_bounds__(kWarpsToReady<Rows>* kWarpSize, 1)
    combine_send_signalled(const __grid_constant__ CombineSend params) {
  __shared__ Send send;
  const Window& window = params.window;
  const WarpItems warp_items(gridDim.x);
  ptx::wait_for_previous_kernel();
  const uint64_t receipt = *params.handle.receipt;
  const bool is_whole = params.shape.is_whole(receipt);
  const uint32_t routes = is_whole ? receipt & ~kInCells : 0;
  gather_credits<kCombine, Delivery::kStamps>(window, send);
  open_send<kCombine, Delivery::kStamps>(window);

  bool finished = true;
#pragma unroll 1
  for (uint32_t first = warp_items.first; first < routes && finished; first += kWarpSize * warp_items.step) {
    const uint32_t index = first + lane_index() * warp_items.step;
    finished = return_rows<Encoded, Rows>(params, send, index, index < routes);
  }

  const Header header{params.shape.combine_signature(is_whole), static_cast<uint32_t>(*params.handle.epoch),
                      static_cast<int>(gridDim.x)};
  if (blockIdx.x == 0) {
    announce<kCombine>(window, to_own_peer(window, send), header);
    hand_over<kCombine, Delivery::kStamps>(window, send, params.handle, params.epoch);
  }
  if (__syncthreads_and(finished)) {
    finish_send<kCombine, Delivery::kStamps>(window, params.cells, send, gridDim.x);
  } else if (threadIdx.x < window.ranks) {
    set_mask(window, threadIdx.x, kFaulty);  // Peers must find this rank silent, and not sum unfinished rows.
  }
  spoil_pending_sums(params);
}

auto signalled_send_for(Format format, bool is_weighted) {
  return by_combine_kind(format, is_weighted, [](auto encoded, auto rows) {
    return combine_send_signalled<decltype(encoded), decltype(rows)>;
  });
}

void launch_combine_send_signalled(const Launcher& launcher, CombineSend params) {
  complete(params);
  params.working_blocks = std::min(launcher.max_sms, kStamps);
  launcher.launch(signalled_send_for(params.shape.format, params.shape.is_weighted),
                  Grid::of(params.working_blocks, warps_to_ready(params.shape.is_weighted)), params);
}

void preload_combine_send_signalled() { preload_each_combine_kind(signalled_send_for); }

}  // namespace ll_ep::internode_ll
