// Launching, on the host.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "common/portable.h"

namespace ll_ep {

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA error in ll_ep: ") + cudaGetErrorString(status));
}

// Makes a device current for its lifetime.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check_cuda(cudaGetDevice(&previous_));
    if (previous_ != device_) check_cuda(cudaSetDevice(device_));
  }
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_;
  int previous_;
};

// A kernel's blocks, sized for WarpItems.
struct Grid {
  static constexpr int kMaxWarps = kMaxThreads / kWarpSize;
  // A dependent launch fills the first SMs that come free, and leaves others idle. So a block with much
  // to do takes over half of an SM's registers, and no second one fits beside it.
  static constexpr int kBusyWarps = 8, kLoneWarps = 20;

  int blocks;
  int warps = 0;
  int shared_bytes = 0;
  int items;
  int roles = 1;  // Sets of `blocks`, which blockIdx.y tells apart.

  // A warp per item where they fit, on up to `max_blocks`, besides `spare_warps` with other duties.
  Grid(int work_items, int max_blocks, int spare_warps)
      : blocks(std::clamp(ceil_div(work_items, kRun), 1, max_blocks)), items(work_items) {
    const int working_warps = ceil_div(items, blocks * kRun) * kRun;
    widen_to(working_warps + spare_warps);
    if (working_warps >= kBusyWarps) widen_to(kLoneWarps);
  }

  static Grid of(int blocks, int warps) {
    Grid grid(0, 1, 0);
    grid.blocks = blocks, grid.warps = warps;
    return grid;
  }

  void widen_to(int least_warps) { warps = ceil_div(std::clamp(least_warps, warps, kMaxWarps), kRun) * kRun; }
};

// Whether the device runs code for sm_90 or later. From a build for older GPUs, even a new one does not.
inline bool runs_hopper_code(int device) {
  int major;
  check_cuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  return major >= 9 && std::max({__CUDA_ARCH_LIST__}) >= 900;
}

struct Launcher {
  int device;
  int max_sms;  // A kernel has at most this many blocks, so it cannot occupy more SMs.
  bool dependent_launch;
  cudaStream_t stream;

  template <typename Params>
  void launch(void (*kernel)(Params), Grid grid, const Params& params) const {
    const DeviceGuard guard(device);
    cudaLaunchAttribute overlap{};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(grid.blocks, grid.roles);
    config.blockDim = dim3(grid.warps * kWarpSize);
    config.dynamicSmemBytes = grid.shared_bytes;
    config.stream = stream;
    config.attrs = &overlap;
    config.numAttrs = dependent_launch ? 1 : 0;
    void* arguments[] = {const_cast<Params*>(&params)};
    check_cuda(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments));
  }

  // For a kernel that was built at run time. The driver is not linked, so that a machine without one can
  // import the module.
  template <typename Params>
  void launch(CUfunction kernel, Grid grid, const Params& params) const {
    static const auto launch_kernel = reinterpret_cast<decltype(&cuLaunchKernelEx)>(
        dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuLaunchKernelEx"));
    const DeviceGuard guard(device);
    check_cuda(
        cudaSetDevice(device));  // Unlike the runtime, the driver does not give a new thread a context.
    CUlaunchAttribute overlap{};
    overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    overlap.value.programmaticStreamSerializationAllowed = 1;
    const CUlaunchConfig config{
        unsigned(grid.blocks),       1,      1,        unsigned(grid.warps * kWarpSize), 1, 1,
        unsigned(grid.shared_bytes), stream, &overlap, dependent_launch ? 1u : 0u};
    void* arguments[] = {const_cast<Params*>(&params)};
    // The runtime's codes are the driver's.
    check_cuda(static_cast<cudaError_t>(launch_kernel(&config, kernel, arguments, nullptr)));
  }
};

// CUDA loads a kernel at its first launch, and may wait for the GPU to do so. A kernel that is
// waiting for a peer would turn that into a deadlock, so all are loaded at set-up.
template <typename Params>
void preload(void (*kernel)(Params), int max_shared_bytes = 0) {
  const void* entry = reinterpret_cast<const void*>(kernel);
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, entry));
  check_cuda(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, max_shared_bytes));
}

}  // namespace ll_ep
