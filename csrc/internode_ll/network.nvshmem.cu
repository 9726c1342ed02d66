// The kernels that call NVSHMEM: the wait kernel, and those that pack and put for remote peers.
#include "comm/nvshmem_link.cuh"
#include "internode_ll/put_bundles.cuh"
#include "internode_ll/put_combine.cuh"
#include "internode_ll/put_dispatch.cuh"
#include "internode_ll/wait_kernel.cuh"

namespace ll_ep::internode_ll {

extern "C" __global__ void __launch_bounds__(kPutWarps* kWarpSize, 1)
    ll_ep_network_wait_kernel(const __grid_constant__ WaitKernel params) {
  wait_and_forward<NvshmemLink>(params);
}

extern "C" __global__ void __launch_bounds__(kPutWarps* kWarpSize, 1)
    ll_ep_put_dispatch(const __grid_constant__ PutDispatch params) {
  put_dispatch<NvshmemLink>(params);
}

extern "C" __global__ void __launch_bounds__(kPutWarps* kWarpSize, 1)
    ll_ep_put_bundles(const __grid_constant__ PutDispatch params) {
  put_bundles<NvshmemLink>(params);
}

extern "C" __global__ void __launch_bounds__(kPutWarps* kWarpSize, 1)
    ll_ep_put_combine(const __grid_constant__ PutCombine params) {
  put_combine<NvshmemLink>(params);
}

}  // namespace ll_ep::internode_ll
