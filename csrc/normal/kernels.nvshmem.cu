// The kernels for several nodes. They are compiled where they run, against the NVSHMEM that is there.
#include "common/nvshmem.cuh"
#include "normal/meet.cuh"
#include "normal/stream.cuh"

namespace ll_ep::normal {

struct Nvshmem {
  static constexpr bool kExists = true;

  // The whole warp calls it. The word is set once the bytes have landed.
  __device__ __forceinline__ static void put(void* target, const void* source, int64_t bytes, uint64_t* word,
                                             uint64_t value, int pe) {
    nvshmem::warp_start_put_and_set(target, source, bytes, word, value, pe);
  }

  __device__ __forceinline__ static void signal(uint64_t* word, uint64_t value, int pe) {
    nvshmem::set(word, value, pe);
  }

  __device__ __forceinline__ static bool has_reached(uint64_t* word, uint64_t value) {
    return nvshmem::has_reached(word, value);
  }
};

extern "C" __global__ void __launch_bounds__(kMeetWarps* kWarpSize, 1)
    meet_across_nodes(const __grid_constant__ Params p) {
  __shared__ int warp_sums[kMeetWarps];
  ptx::follow_previous_kernel();
  Meeting<Nvshmem>(p).run(warp_sums);
}

extern "C" __global__ void __launch_bounds__(kStreamThreads, 1)
    dispatch_across_nodes(const __grid_constant__ Params p) {
  extern __shared__ __align__(kLineBytes) char shared[];
  ptx::wait_for_previous_kernel();
  stream_rows<Nvshmem, true>(p, shared);
}

extern "C" __global__ void __launch_bounds__(kStreamThreads, 1)
    combine_across_nodes(const __grid_constant__ Params p) {
  extern __shared__ __align__(kLineBytes) char shared[];
  stream_rows<Nvshmem, false>(p, shared);
}

}  // namespace ll_ep::normal
