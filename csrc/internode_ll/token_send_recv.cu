#include "internode_ll/token_recv.cuh"
#include "internode_ll/token_send.cuh"

namespace ll_ep::internode_ll {

constexpr Delivery kTokensInOneKernel = Delivery::kFlagsInOneKernel;

template <typename Rows, typename Vector>
__global__ void __launch_bounds__(kOneKernelWarps* kWarpSize, 1)
    token_send_recv(const __grid_constant__ SendRecv<TokenSend, TokenRecv> params) {
  if constexpr (kHasFlags) {
    if (blockIdx.y == 0) return send_token_major<Rows, kTokensInOneKernel>(params.send);
    receive_entries<ToRows<Vector, Sources::kPlain, true>, Sources::kPlain, SentAlongside<kDispatch>, true>(
        params.receive, params.send.slot);
  }
}

template <typename Vector>
auto token_send_recv_for(Format format) {
  if (format == Format::kMxfp8) return token_send_recv<QuantisedRows<Mxfp8, kTokensInOneKernel>, Vector>;
  if (is_quantised_in_send(format)) return token_send_recv<QuantisedRows<Fp8, kTokensInOneKernel>, Vector>;
  return token_send_recv<UnchangedRows<uint4, kTokensInOneKernel>, Vector>;
}

bool launch_token_send_recv(const Launcher& launcher, SendRecv<TokenSend, TokenRecv> params,
                            Expected expected) {
  const Shape& shape = params.send.shape;
  const auto kernel_for = shape.is_in_place ? token_send_recv_for<InPlace> : token_send_recv_for<uint4>;
  return has_plain_sources(params.receive) &&
         launch_as_one_kernel(launcher, kernel_for(shape.format), params, expected, [&](int blocks) {
           return std::pair(size_token_send(params.send, blocks, true),
                            size_token_recv(params.receive, blocks, expected));
         });
}

void preload_token_send_recv() {
  for (const Format format : {Format::kBf16, Format::kFp8, Format::kMxfp8})
    for (const auto kernel_for : {token_send_recv_for<InPlace>, token_send_recv_for<uint4>})
      preload(kernel_for(format));
}

}  // namespace ll_ep::internode_ll
