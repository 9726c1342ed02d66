#include "normal/kernels.h"
#include "normal/layout.cuh"
#include "normal/meet.cuh"
#include "normal/route.cuh"
#include "normal/stream.cuh"

namespace ll_ep::normal {

__global__ void __launch_bounds__(kRouteWarps* kWarpSize, 1) layout(const __grid_constant__ LayoutParams p) {
  __shared__ int counts[kMaxColumns + kMaxExperts];
  lay_out_tokens(p, counts);
}

__global__ void __launch_bounds__(kRouteWarps* kWarpSize, 1) route(const __grid_constant__ Params p) {
  __shared__ int counts[kMaxChannelsPerBlock * kMaxColumns];
  route_tokens(p, counts);
}

__global__ void __launch_bounds__(kMeetWarps* kWarpSize, 1) meet(const __grid_constant__ Params p) {
  __shared__ int warp_sums[kMeetWarps];
  Meeting<NoNetwork>(p).run(warp_sums);
}

__global__ void __launch_bounds__(kStreamThreads, 1) dispatch(const __grid_constant__ Params p) {
  extern __shared__ __align__(kLineBytes) char shared[];
  stream_rows<NoNetwork, true>(p, shared);
}

__global__ void __launch_bounds__(kStreamThreads, 1) combine(const __grid_constant__ Params p) {
  extern __shared__ __align__(kLineBytes) char shared[];
  stream_rows<NoNetwork, false>(p, shared);
}

Kernels built_kernels() { return {layout, route, meet, dispatch, combine}; }

}  // namespace ll_ep::normal
