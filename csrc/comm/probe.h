// Shows whether a kernel's stores reach other GPUs.
#pragma once

#include <cstdint>
#include <vector>

namespace ll_ep {

// On the default stream. It takes at most one address for each rank.
void store_word_at_each(int device, const std::vector<uintptr_t>& addresses, uint32_t word);

}  // namespace ll_ep
