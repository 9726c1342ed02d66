#include "internode_ll/compact_recv.cuh"
#include "internode_ll/compact_send.cuh"

namespace ll_ep::internode_ll {

__global__ void __launch_bounds__(kOneKernelWarps* kWarpSize, 1)
    compact_send_recv(const __grid_constant__ SendRecv<TokenSend, CompactRecv> params) {
  if constexpr (kHasFlags) {
    if (blockIdx.y == 0) return send_compact<uint4, Delivery::kFlagsInOneKernel>(params.send);
    receive_compact<uint4, Sources::kPlain, SentAlongside<kDispatch>, true>(params.receive);
  }
}

bool launch_compact_send_recv(const Launcher& launcher, SendRecv<TokenSend, CompactRecv> params,
                              Expected expected) {
  return has_plain_sources(params.receive) &&
         launch_as_one_kernel(launcher, compact_send_recv, params, expected, [&](int blocks) {
           return std::pair(size_token_send(params.send, blocks, true),
                            size_compact_recv(params.receive, blocks, expected));
         });
}

void preload_compact_send_recv() { preload(compact_send_recv, kMostCompactIndexBytes); }

}  // namespace ll_ep::internode_ll
