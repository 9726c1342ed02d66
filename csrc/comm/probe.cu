#include "comm/probe.h"
#include "common/launch.h"

namespace ll_ep {

struct Probe {
  uint32_t* places[kMaxRanks];
  uint32_t word;
};

__global__ void __launch_bounds__(kMaxRanks, 1) probe_peers(const __grid_constant__ Probe params) {
  if (uint32_t* const place = params.places[threadIdx.x]) *place = params.word;
}

void store_word_at_each(int device, const std::vector<uintptr_t>& addresses, uint32_t word) {
  if (addresses.size() > kMaxRanks) throw std::length_error("there are more addresses than ranks");
  Probe params{{}, word};
  for (size_t index = 0; index < addresses.size(); ++index)
    params.places[index] = reinterpret_cast<uint32_t*>(addresses[index]);
  Launcher{device, 1, false, nullptr}.launch(probe_peers, Grid::of(1, kMaxRanks / kWarpSize), params);
}

}  // namespace ll_ep
