// What the kernels and their launchers use of the CUDA toolkit's headers. It precedes every file.
#pragma once

#include <dlfcn.h>
#include <math.h>

#include "streams.h"

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __noinline__
#define __CUDA_ARCH_LIST__ __CUDA_ARCH__

// The runtime. A stream's handle is its rank.
enum cudaError_t { cudaSuccess };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone };
enum {
  cudaDevAttrComputeCapabilityMajor,
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaLaunchAttributeProgrammaticStreamSerialization,
  CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
};
using cudaStream_t = struct CUstream_st*;
// Given its parameter, it returns the kernel with a copy of that.
struct CUfunc_st {
  std::function<void()> (*bind)(const void* params);
};
using CUfunction = CUfunc_st*;
struct dim3 {
  unsigned x, y;
  dim3(unsigned columns = 1, unsigned rows = 1) : x(columns), y(rows) {}
};
struct cudaFuncAttributes {};
struct cudaLaunchAttribute {
  int id;
  struct {
    int programmaticStreamSerializationAllowed;
  } val, value;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

inline const char* cudaGetErrorString(cudaError_t) { return "none"; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus*) { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* major, int, int) {
  return *major = __CUDA_ARCH__ / 100, cudaSuccess;
}
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return cudaSuccess; }
inline cudaError_t cudaFuncSetAttribute(const void*, int, int) { return cudaSuccess; }

// The real one is not told the parameter's type, so this takes `kernel` and `params` from its caller.
#define cudaLaunchKernelExC(config, entry, arguments)                                                        \
  (void(arguments),                                                                                          \
   streams::enqueue(reinterpret_cast<intptr_t>((config)->stream), (config)->gridDim.x, (config)->gridDim.y,  \
                    (config)->blockDim.x, (config)->dynamicSmemBytes, [kernel, params] { kernel(params); }), \
   cudaSuccess)

// The driver, which launches only the kernels that call NVSHMEM.
using CUlaunchAttribute = cudaLaunchAttribute;
struct CUlaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  cudaStream_t stream;
  CUlaunchAttribute* attributes;
  unsigned attribute_count;
};
// They suit any block that has a thread for each rank, and a narrow one takes far less time here.
inline unsigned most_network_threads;
inline int cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void** arguments, void**) {
  streams::enqueue(reinterpret_cast<intptr_t>(config->stream), config->grid[0], 1,
                   std::min(config->block[0], most_network_threads), config->shared_bytes,
                   kernel->bind(arguments[0]));
  return cudaSuccess;
}
#define dlsym(library, name) &cuLaunchKernelEx

// Numbers. Every conversion rounds to the nearest, and a tie to the even one.
enum { __NV_SATFINITE, __NV_E4M3 };
struct __half2_raw {
  uint16_t x, y;
};
using __nv_bfloat162_raw = __half2_raw;

namespace gpu {

// A binary format as IEEE 754 lays it out, short of its infinities and NaNs.
template <int kExponentBits, int kMantissaBits>
struct SmallFloat {
  static constexpr int kLeastExponent = 2 - (1 << (kExponentBits - 1)),
                       kSignBit = kExponentBits + kMantissaBits;

  static uint16_t encode(float value) {
    const int exponent = std::max(ilogbf(value), kLeastExponent);
    const int steps = lrint(ldexp(fabs(value), kMantissaBits - exponent));
    return !!signbit(value) << kSignBit | (((exponent - kLeastExponent) << kMantissaBits) + steps);
  }
  static float decode(uint16_t bits) {
    const int size = bits & ((1 << kSignBit) - 1), binade = std::max((size >> kMantissaBits) - 1, 0);
    return ldexpf((bits >> kSignBit ? -1 : 1) * (size - (binade << kMantissaBits)),
                  binade + kLeastExponent - kMantissaBits);
  }
};

// The tests keep to finite values in these two.
using Fp16 = SmallFloat<5, 10>;
using E4m3 = SmallFloat<4, 3>;

inline uint16_t to_bf16(float value) { return isnan(value) ? 0x7fff : SmallFloat<8, 7>::encode(value); }

}  // namespace gpu

inline __nv_bfloat162_raw __floats2bfloat162_rn(float x, float y) {
  return {gpu::to_bf16(x), gpu::to_bf16(y)};
}
inline __half2_raw __floats2half2_rn(float x, float y) {
  return {gpu::Fp16::encode(x), gpu::Fp16::encode(y)};
}
inline uint16_t __ushort_as_half(uint16_t bits) { return bits; }
inline float __half2float(uint16_t bits) { return gpu::Fp16::decode(bits); }
inline float2 __half22float2(__half2_raw pair) { return {__half2float(pair.x), __half2float(pair.y)}; }
inline uint8_t __nv_cvt_float_to_fp8(float value, int, int) {
  return gpu::E4m3::encode(std::clamp(value, -448.0f, 448.0f));
}
inline uint16_t __nv_cvt_float2_to_fp8x2(float2 pair, int, int) {
  return __nv_cvt_float_to_fp8(pair.x, 0, 0) | __nv_cvt_float_to_fp8(pair.y, 0, 0) << 8;
}
inline __half2_raw __nv_cvt_fp8x2_to_halfraw2(uint16_t pair, int) {
  return __floats2half2_rn(gpu::E4m3::decode(pair & 0xff), gpu::E4m3::decode(pair >> 8));
}
inline uint32_t __float2uint_rd(float value) { return fmaxf(value, 0); }
#define __log2f log2f
