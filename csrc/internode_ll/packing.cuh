// Gathers scattered lines into consecutive ones.
#pragma once

#include "common/divisor.h"

namespace ll_ep::internode_ll {

constexpr int kLineVectors = kLineBytes / sizeof(uint4);

// A dispatch's packed message: its routing, and then the rows that `place_of(row)` names.
template <typename PlaceOf>
struct RoutingAndRows {
  char* routing;
  Lines routing_size;
  char* rows;
  Divisor row_size;
  PlaceOf place_of;

  __device__ __forceinline__ uint4 load(Lines line, int vector) const {
    if (line < routing_size) return advance<uint4>(routing, line)[vector];
    const uint32_t place = place_of(row_size.quotient(line - routing_size));
    return advance<uint4>(rows, place * row_size.value + row_size.remainder(line - routing_size))[vector];
  }
};

template <typename PlaceOf>
RoutingAndRows(char*, Lines, char*, Divisor, PlaceOf) -> RoutingAndRows<PlaceOf>;

// The whole block copies lines `first` to `end` of the contents, which have load(line, vector).
template <typename Contents>
__device__ __forceinline__ void pack(const Contents& contents, Lines first, Lines end, char* target) {
  constexpr int kLoadsInFlight = 8;
  const int vector = threadIdx.x % kLineVectors;
  const Lines step = blockDim.x / kLineVectors;
#pragma unroll 1
  for (Lines line = first + threadIdx.x / kLineVectors; line < end; line += kLoadsInFlight * step) {
    uint4 held[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i)
      if (line + i * step < end) held[i] = contents.load(line + i * step, vector);
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i)
      if (line + i * step < end) advance<uint4>(target, line - first + i * step)[vector] = held[i];
  }
}

// The same for one of several even parts of `size` lines, which keep their places.
template <typename Contents>
__device__ __forceinline__ void pack_part(const Contents& contents, Lines size, int part, int parts,
                                          char* target) {
  const Lines share = ceil_div(size, parts), first = part * share;
  pack(contents, first, min(first + share, size), advance(target, first));
}

}  // namespace ll_ep::internode_ll
