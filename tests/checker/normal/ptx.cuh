// Takes the place of csrc/normal/ptx.cuh. ring_link.h has the bodies.
#pragma once

#include <cstdint>

namespace ll_ep::ptx {

inline uint64_t load_signal(const uint64_t* source);
inline void store_signal(uint64_t* target, uint64_t value);

}  // namespace ll_ep::ptx
