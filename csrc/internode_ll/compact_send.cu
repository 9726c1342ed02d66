#include "internode_ll/compact_send.cuh"

namespace ll_ep::internode_ll {

template <typename Vector, Delivery kDelivery>
__global__ void __launch_bounds__(kRoomyWarps* kWarpSize, 1)
    compact_send(const __grid_constant__ TokenSend params) {
  if constexpr (kIsBuilt<kDelivery>) send_compact<Vector, kDelivery>(params);
}

static auto compact_send_for(int vector_bytes, bool has_flags) {
  if (has_flags) return compact_send<uint4, Delivery::kFlags>;
  return vector_bytes == sizeof(uint4) ? compact_send<uint4, Delivery::kStamps>
                                       : compact_send<uint2, Delivery::kStamps>;
}

void launch_compact_send(const Launcher& launcher, TokenSend params, bool has_flags) {
  const Grid grid = size_token_send(params, launcher.max_sms, has_flags);
  launcher.launch(compact_send_for(params.shape.vector_bytes(), has_flags), grid, params);
}

void preload_compact_send() {
  for (const bool has_flags : {false, true}) preload(compact_send_for(sizeof(uint4), has_flags));
  preload(compact_send_for(sizeof(uint2), false));
}

}  // namespace ll_ep::internode_ll
