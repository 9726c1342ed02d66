// A compact dispatch travels as a token-major one does. Only its handle differs.
#pragma once

#include "internode_ll/compact_answers.cuh"
#include "internode_ll/token_send.cuh"

namespace ll_ep::internode_ll {

struct CompactChoices {
  static constexpr bool kBlanksOutputs = false;

  Answer answer;

  __device__ __forceinline__ CompactChoices(const TokenSend& params, int token, int expert, int peer)
      : answer(params.window, params.shape, token, expert, on_same_rank(params.shape, peer)) {}

  __device__ __forceinline__ bool comes_back() const { return answer.comes_back; }
  __device__ __forceinline__ uint32_t return_row(const TokenSend&, uint32_t, int) const {
    return answer.return_row;
  }

  // The caller may change its own ids once the call has returned.
  __device__ __forceinline__ static void keep(const TokenSend& params, uint32_t index, RawId id) {
    params.picks.write_id(index, params.ids.whole(id));
  }

 private:
  __device__ __forceinline__ static unsigned on_same_rank(const Shape& shape, int peer) {
    return __match_any_sync(kAllLanes, peer) &
           __ballot_sync(kAllLanes, (peer >= 0) & (lane_index() < shape.topk.value));
  }
};

template <typename Vector, Delivery kDelivery>
__device__ __forceinline__ void send_compact(const TokenSend& params) {
  send_token_major<UnchangedRows<Vector, kDelivery>, kDelivery, CompactChoices>(params);
}

}  // namespace ll_ep::internode_ll
