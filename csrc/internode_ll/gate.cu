// The gate of a buffer whose peers are all near.
#include "internode_ll/gate.cuh"
#include "internode_ll/kernels.h"

namespace ll_ep::internode_ll {

struct NoNetwork {
  int rank;

  __device__ void set(int, uint64_t*, uint64_t) const {}
  __device__ bool equals(uint64_t*, uint64_t) const { return false; }
  __device__ bool has_reached(uint64_t*, uint64_t) const { return false; }
};

__global__ void __launch_bounds__(kMaxRanks, 1) gate(const __grid_constant__ Gate params) {
  Gatekeeper<NoNetwork>(params, {params.window.rank}).run();
}

void launch_gate(const Launcher& launcher, const Gate& params) { launcher.launch(gate, gate_grid(), params); }

void preload_gate() { preload(gate); }

}  // namespace ll_ep::internode_ll
