// Token-major dispatch: writes each row to the ranks of its experts, and its choices to all.
#pragma once

#include "common/row_piece.cuh"
#include "internode_ll/dispatch_formats.cuh"
#include "internode_ll/flagged_rows.cuh"
#include "internode_ll/kernels.h"

namespace ll_ep::internode_ll {

__device__ __forceinline__ char* slot_start(const TokenSend& params, const Send& send) {
  return advance(params.window.base, params.window.inbox(slot_of(send.epoch), 0));
}

// A token's work items are the parts of its row, and then its picks. A warp calls load() for a part, and
// then send().

// The parts are the pieces of the values, and then the scales, if there are any.
template <typename Vector, Delivery kDelivery>
class UnchangedRows {
 public:
  __device__ __forceinline__ void load(const TokenSend& params, int token, int part) {
    if (part < params.split.pieces.value)
      piece_.load(params.values + token * params.token_stride, params.split, part);
  }

  __device__ __forceinline__ void send(const TokenSend& params, const Send& send, Targets targets, int token,
                                       int part) const {
    char* const slot = slot_start(params, send);
    if (part < params.split.pieces.value) {
      if constexpr (kFlags) {
        return put_part(params, send, targets, *this, token);
      } else {
        char* const values = params.places.values_of(slot, token);
        return targets.for_each(send, [&](PeerOffset target) { piece_.store(target.from(values)); });
      }
    }
    const uint32_t words = params.shape.scale_words;
#pragma unroll 1
    for (uint32_t word = lane_index(); word - lane_index() < words; word += kWarpSize) {
      const ScaleWord scale{word < words, params.cells.scales_offset + word,
                            word < words ? params.scales[token * words + word] : 0};
      if constexpr (kFlags) {
        put_part(params, send, targets, scale, token);
      } else {
        targets.for_each(send, [&](PeerOffset target) {
          if (scale.exists) target.from(params.places.scales_of(slot, token))[word] = scale.bits;
        });
      }
    }
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_value(unsigned, uint32_t, Visit visit) const {
    piece_.for_each([&](Vector values, unsigned vector, bool exists) {
      if (exists) visit(cell_of_vector(vector), values);
    });
  }

 private:
  static constexpr bool kFlags = kDelivery != Delivery::kStamps;

  struct ScaleWord {
    bool exists;
    uint32_t cell, bits;

    template <typename Visit>
    __device__ __forceinline__ void for_each_value(unsigned, uint32_t, Visit visit) const {
      if (exists) visit(cell, bits);
    }
  };

  RowPiece<Vector, kFlags ? kFlaggedVectorsPerLane : RowSplit::kVectorsPerLane> piece_;
};

template <typename Quantiser, Delivery kDelivery>
class QuantisedRows {
 public:
  __device__ __forceinline__ void load(const TokenSend& params, int token, int part) {
    chunk_.load(reinterpret_cast<const uint4*>(params.values + token * params.token_stride), part,
                params.shape.hidden);
  }

  __device__ __forceinline__ void send(const TokenSend& params, const Send& send, Targets targets, int token,
                                       int) {
    const Shape& shape = params.shape;
    chunk_.encode({shape.format, static_cast<unsigned>(shape.hidden), params.global_scale});
    if constexpr (kDelivery == Delivery::kStamps) {
      char* const slot = slot_start(params, send);
      chunk_.aim(params.places.values_of(slot, token), params.places.scales_of(slot, token), shape.hidden);
      targets.for_each(send, [&](PeerOffset target) { chunk_.store(target); });
    } else {
      put_part(params, send, targets, chunk_, token);
    }
  }

 private:
  QuantisedChunk<Quantiser> chunk_;
};

// What the handle keeps of a token's choices. A rank returns one row for a token, which counts as that of its
// first expert.
struct TokenChoices {
  static constexpr bool kBlanksOutputs = true;

  bool is_first_for_peer;

  __device__ __forceinline__ TokenChoices(const TokenSend&, int, int, int peer)
      : is_first_for_peer(Targets(peer).is_first_for_its_rank()) {}

  __device__ __forceinline__ bool comes_back() const { return is_first_for_peer; }
  __device__ __forceinline__ uint32_t return_row(const TokenSend& params, uint32_t index, int token) const {
    return params.window.return_row(index, token);
  }
  __device__ __forceinline__ static void keep(const TokenSend&, uint32_t, RawId) {}
};

// Lane k holds choice k. Every same-node rank gets them all, which also tells it whether the row is coming.
template <Delivery kDelivery, typename Choices>
__device__ __forceinline__ void send_picks(const TokenSend& params, const Send& send, int token, RawId id,
                                           float weight, int peer) {
  const Window& window = params.window;
  const int expert = params.ids.narrow(id);
  const Choices choices(params, token, expert, peer);
  if (lane_index() >= params.shape.topk.value) return;
  const bool is_bad = peer < 0 && expert != -1;
  if (LL_EP_UNLIKELY(is_bad))
    report_bad_id(window, Phase::kDispatchSend, send.epoch, token, params.ids.whole(id));

  const uint32_t index = token * params.shape.topk.value + lane_index();
  const Pick blank{-1, static_cast<uint16_t>(token), 0.0f};
  const Pick pick{static_cast<int16_t>(expert), blank.token, weight};
  const int answered_by = is_bad ? Ids::kInvalid : choices.comes_back() ? expert : -1;
  if (peer < 0 || !send.is_remote(peer))
    params.handle.sent[index] = {answered_by, choices.return_row(params, index, token)};
  Choices::keep(params, index, id);
  const Lines picks = window.inbox(slot_of(send.epoch), 0) + window.rank * params.places.source_size;
  Cell* const cell = params.cells.entry<Pick>(own_inbox(window, params.cells, send), index);
#pragma unroll 4
  for (int target = 0; target < window.ranks; ++target) {
    if (!send.is_live(target)) continue;
    const Pick theirs = target == peer ? pick : blank;
    if constexpr (kDelivery == Delivery::kStamps) {
      send.on<Pick>(window, target, picks)[index] = theirs;
    } else {
      put_cells(send.offsets[target], cell, theirs, flag_of(send.epoch));
    }
  }
}

// Done here, by the warps that have no credits to gather, so that the receive need only write the rows
// that it hears of.
__device__ __forceinline__ void blank_outputs(const TokenSend& params) {
  const uint32_t busy = ceil_div(params.window.ranks, kWarpSize) * kWarpSize, idle = blockDim.x - busy;
  const uint32_t picks = params.shape.expert_rows * params.shape.topk.value;
#pragma unroll 1
  for (uint32_t index = blockIdx.x * idle + threadIdx.x - busy; index < picks;
       index += params.working_blocks * idle)
    params.picks.write(index, -1, 0.0f);
}

template <typename Rows, Delivery kDelivery, typename Choices = TokenChoices>
__device__ __forceinline__ void send_token_major(const TokenSend& params) {
  __shared__ Send send;
  constexpr bool kFlags = kDelivery != Delivery::kStamps,
                 kOneKernel = kDelivery == Delivery::kFlagsInOneKernel;
  if (follows_the_peer_warps(params.window)) ptx::fetch_parameters(params);
  const Window& window = params.window;
  const Shape& shape = params.shape;
  const WarpItems warp_items(params.working_blocks);
  const bool is_working = !kFlags || blockIdx.x < params.working_blocks;
  const int items = is_working ? params.tokens * params.parts.value : 0;
  const int picks_part = params.parts.value - 1;
  const int stamps = kFlags ? 0 : params.working_blocks;

  Rows rows;
  RawId id;
  float weight;
  const auto load = [&](int item) {
    if (item >= items) return;
    const int token = params.parts.quotient(item), part = params.parts.remainder(item);
    const uint32_t choice = token * shape.topk.value + min(lane_index(), shape.topk.value - 1);
    id = params.ids.load(choice);
    weight = params.weights[choice];
    if (part != picks_part) rows.load(params, token, part);
  };

  ptx::wait_for_previous_kernel();
  if (kFlags) Courier::set_out(window);
  const SendToPeer to = gather_credits<kDispatch, kDelivery, true>(window, send, params.slot);
  if (blockIdx.x == 0)
    announce<kDispatch>(window, to, {shape.signature, static_cast<uint32_t>(params.tokens), stamps});
  load(warp_items.first);
  if (Choices::kBlanksOutputs && !kOneKernel && is_working && warp_index() * kWarpSize >= window.ranks)
    blank_outputs(params);
  open_send<kDispatch, kDelivery>(window);
  if (blockIdx.x == 0) {
    hand_over<kDispatch, kDelivery>(window, send, params.handle, params.handle.epoch);
    if constexpr (std::is_same_v<Rows, QuantisedRows<Nvfp4, kDelivery>>)
      send_global_scale<kDelivery>(window, params.cells, send, params.global_scale);
  }

#pragma unroll 1
  for (int item = warp_items.first; item < items; load(item += warp_items.step)) {
    const int token = params.parts.quotient(item), part = params.parts.remainder(item);
    const int expert = params.ids.narrow(id);
    const int peer = shape.experts.contains(expert) ? shape.experts.rank_of(expert) : -1;
    if (part == picks_part) {
      send_picks<kDelivery, Choices>(params, send, token, id, weight, peer);
    } else {
      rows.send(params, send, Targets(peer), token, part);
    }
  }
  finish_send<kDispatch, kDelivery>(window, params.cells, send, stamps);
}

}  // namespace ll_ep::internode_ll
