// The kernels, as one file, since their headers take longer to compile than they do.
#include "internode_ll/combine_recv.cu"
#include "internode_ll/combine_recv_biased.cu"
#include "internode_ll/combine_send.cu"
#include "internode_ll/combine_send_recv.cu"
#include "internode_ll/combine_send_signalled.cu"
#include "internode_ll/compact_recv.cu"
#include "internode_ll/compact_send.cu"
#include "internode_ll/compact_send_recv.cu"
#include "internode_ll/dispatch_recv.cu"
#include "internode_ll/dispatch_send.cu"
#include "internode_ll/dispatch_send_recv.cu"
#include "internode_ll/network.nvshmem.cu"
#include "internode_ll/token_recv.cu"
#include "internode_ll/token_send.cu"
#include "internode_ll/token_send_recv.cu"
#include "internode_ll/wait_kernel.cu"

namespace ll_ep::internode_ll {

template <typename Params, void (*kKernel)(Params)>
uintptr_t handle_of() {
  static CUfunc_st handle{[](const void* params) -> std::function<void()> {
    return [copy = *static_cast<const Params*>(params)] { kKernel(copy); };
  }};
  return reinterpret_cast<uintptr_t>(&handle);
}

std::vector<uintptr_t> network_kernels() {
  return {handle_of<WaitKernel, ll_ep_network_wait_kernel>(), handle_of<PutDispatch, ll_ep_put_dispatch>(),
          handle_of<PutDispatch, ll_ep_put_bundles>(), handle_of<PutCombine, ll_ep_put_combine>()};
}

}  // namespace ll_ep::internode_ll

// Stands for a caller's kernel. It is here so that its accesses are checked too.
void copy_on_stream(int rank, char* target, const char* source, size_t bytes) {
  streams::enqueue(rank, 1, 1, gpu::kLanes, 0, [=] {
    for (size_t at = threadIdx.x; at < bytes; at += gpu::kLanes) target[at] = source[at];
  });
}
