// The wait kernel of a buffer whose peers are all on this node.
#include "comm/no_network.h"
#include "internode_ll/kernels.h"
#include "internode_ll/wait_kernel.cuh"

namespace ll_ep::internode_ll {

__global__ void __launch_bounds__(kMaxRanks, 1) wait_kernel(const __grid_constant__ WaitKernel params) {
  wait_and_forward<NoNetwork>(params);
}

void launch_wait_kernel(const Launcher& launcher, const WaitKernel& params) {
  launcher.launch(wait_kernel, Grid::of(1, kWaitWarps), params);
}

void preload_wait_kernel() { preload(wait_kernel); }

}  // namespace ll_ep::internode_ll
