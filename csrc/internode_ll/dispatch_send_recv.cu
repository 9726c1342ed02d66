#include "internode_ll/dispatch_recv.cuh"
#include "internode_ll/dispatch_send.cuh"

namespace ll_ep::internode_ll {

template <typename Chunk, bool kWeighted>
__global__ void __launch_bounds__(kOneKernelWarps* kWarpSize, 1)
    dispatch_send_recv(const __grid_constant__ SendRecv<DispatchSend, DispatchRecv> params) {
  if constexpr (kHasFlags) {
    if (blockIdx.y == 0) return send_dispatch<Chunk, kWeighted, Delivery::kFlagsInOneKernel>(params.send);
    receive_entries<ToExperts<uint4, Sources::kPlain, kWeighted>, Sources::kPlain, SentAlongside<kDispatch>,
                    true>(params.receive);
  }
}

template <bool kWeighted>
auto dispatch_send_recv_for(Format format) {
  if (format == Format::kBf16) return dispatch_send_recv<Bf16Chunk, kWeighted>;
  return format == Format::kMxfp8 ? dispatch_send_recv<QuantisedChunk<Mxfp8>, kWeighted>
                                  : dispatch_send_recv<QuantisedChunk<Fp8>, kWeighted>;
}

bool launch_dispatch_send_recv(const Launcher& launcher, SendRecv<DispatchSend, DispatchRecv> params,
                               Expected expected) {
  const Shape& shape = params.send.shape;
  const auto kernel_for = shape.is_weighted ? dispatch_send_recv_for<true> : dispatch_send_recv_for<false>;
  return is_plain(params.receive) &&
         launch_as_one_kernel(launcher, kernel_for(shape.format), params, expected, [&](int blocks) {
           return std::pair(size_dispatch_send(params.send, blocks, true),
                            size_dispatch_recv(params.receive, blocks, expected));
         });
}

void preload_dispatch_send_recv() {
  for (const Format format : {Format::kBf16, Format::kFp8, Format::kMxfp8})
    for (const auto kernel_for : {dispatch_send_recv_for<false>, dispatch_send_recv_for<true>})
      preload(kernel_for(format), kMaxExperts * kTallyBytesPerExpert);
}

}  // namespace ll_ep::internode_ll
