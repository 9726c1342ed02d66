// The receive of DeepEP V2's layouts: a row for each token that came, or for each of its experts here, with
// no holes. It also writes the fields of V2's handle, and the way back.
#pragma once

#include "internode_ll/compact_answers.cuh"
#include "internode_ll/compact_totals.cuh"

namespace ll_ep::internode_ll {

constexpr int kCompactWarps = kOneKernelWarps;

// A token has a part for each piece of its row, and a last one for all that goes with it. A warp takes each.
template <typename Vector, Sources kSources>
class ToCompactRows {
 public:
  __device__ __forceinline__ ToCompactRows(const CompactRecv& params, const EntryList<kSources>& list,
                                           WarpItems warp_items, Epoch epoch)
      : params_(params),
        out_(params.out),
        window_(params.window),
        shape_(params.shape),
        list_(list),
        warp_items_(warp_items),
        epoch_(epoch),
        index_(params) {}

  __device__ __forceinline__ void take_stamped_tokens() const {
    if (!list_.any_has_stamps()) return;
    list_.template for_each_piece<false>(warp_items_, params_.parts, [&](Place at, uint32_t part) {
      return take_stamped_part(at, part), true;
    });
  }

  // False if a cell never comes. With `kMeets`, the whole block calls it, and the barrier after the index's
  // marks comes only once each warp has its first part in hand.
  template <bool kMeets>
  __device__ __forceinline__ bool take_flagged_tokens(bool is_sound) const {
    const CellLayout& cells = params_.cells;
    const Divisor& parts = params_.flagged_parts;
    const int items = list_.count() * parts.value;
    const Flag flag = flag_of(epoch_);
#pragma unroll 1
    for (int item = warp_items_.first; item < items || (kMeets && item == warp_items_.first);
         item += warp_items_.step) {
      const Place at = list_.find(parts.quotient(item));
      const uint32_t part = parts.remainder(item);
      const uint32_t inbox = cells.inbox(slot_of(epoch_), at.source, window_.ranks);
      FlaggedPiece row(cells, cells.row(inbox, at.position), params_.flagged_split, part, shape_.scale_words,
                       flag);
      Flagged<Pick> pick;
      unsigned ours = 0;
      bool arrived;
      const auto poll = [&] {
        pick.load(cells.entry<Pick>(inbox, own_choice(at)));
        row.load();
        ours = chosen_here(pick.value());
        return arrived = pick.has(flag) & (row.has(flag) | !ours);
      };
      if (is_sound && item < items && list_.has_flags(at.source))
        is_sound =
            wait_for_flags<kDispatch>(window_, epoch_, poll, [&] { return arrived ? kNoneLate : at.source; });
      if (kMeets && item == warp_items_.first) is_sound = __syncthreads_and(is_sound);
      if (!is_sound) return false;
      if (!ours) continue;
      if (part + 1 == parts.value) {
        record_token(at, pick.value(), ours, kInCells);
        continue;
      }
      for_each_row(at, pick.value(), ours, [&](uint32_t target, unsigned) {
        uint32_t* const scales = scales_of(params_, target);
        row.store(values_of(params_, target), scales, params_.scale_word_stride);
        is_sound =
            is_sound && row.copy_more_scales(window_, epoch_, at.source, scales, params_.scale_word_stride);
      });
    }
    return is_sound;
  }

 private:
  using Place = typename EntryList<kSources>::Place;

  __device__ __forceinline__ int topk() const { return shape_.topk.value; }

  // Lane k holds pick k.
  __device__ __forceinline__ uint32_t own_choice(Place at) const {
    return at.position * topk() + min(lane_index(), topk() - 1);
  }
  __device__ __forceinline__ unsigned chosen_here(Pick pick) const {
    return __ballot_sync(kAllLanes, (pick.expert >= 0) & (lane_index() < topk()));
  }

  // Calls `visit(row, lanes)` in the whole warp for each of a token's rows, with the picks that it serves.
  template <typename Visit>
  __device__ __forceinline__ void for_each_row(Place at, Pick pick, unsigned ours, Visit visit) const {
#pragma unroll 1
    for (unsigned lanes; ours; ours &= ~lanes) {
      uint32_t row;
      if (params_.is_expanded) {
        const int expert = __shfl_sync(kAllLanes, int{pick.expert}, __ffs(ours) - 1);
        lanes = ours & __ballot_sync(kAllLanes, pick.expert == expert);
        row = index_.row_of(at.index, expert - params_.first_expert);
      } else {
        lanes = ours, row = index_.tokens_before(at.index);
      }
      visit(row, lanes);
    }
  }

  __device__ __forceinline__ void take_stamped_part(Place at, uint32_t part) const {
    char* const inbox = advance(window_.base, window_.inbox(slot_of(epoch_), at.source));
    const Pick pick = reinterpret_cast<const Pick*>(inbox)[own_choice(at)];
    const unsigned ours = chosen_here(pick);
    if (!ours) return;
    if (part + 1 == params_.parts.value) return record_token(at, pick, ours, 0);
    const Lines rows = kSources == Sources::kPlain ? shape_.rows_offset : list_.rows_offset(at.source);
    const char* const sent = advance(inbox, rows + at.position * shape_.row_size);
    const uint32_t* const scales = reinterpret_cast<const uint32_t*>(sent + shape_.scales_offset);
    RowPiece<Vector> values;
    values.load(sent, params_.split, part);
    for_each_row(at, pick, ours, [&](uint32_t row, unsigned) {
      values.store(values_of(params_, row));
#pragma unroll 1
      for (uint32_t word = part * kWarpSize + lane_index(); word < shape_.scale_words;
           word += params_.split.pieces.value * kWarpSize)
        scales_of(params_, row)[uint64_t{word} * params_.scale_word_stride] = scales[word];
    });
  }

  __device__ __forceinline__ void record_token(Place at, Pick pick, unsigned ours, uint32_t in_cells) const {
    const bool is_ours = ours >> lane_index() & 1;
    const uint32_t received = index_.tokens_before(at.index);
    int row = is_ours ? static_cast<int>(received) : -1;
    if (params_.is_expanded)
      for_each_row(at, pick, ours, [&](uint32_t expanded, unsigned lanes) {
        if (lanes >> lane_index() & 1) row = expanded;
        write_row_weight(expanded, lanes, pick.weight);
      });

    int* const metadata = out_.metadata + received * (kMetadataHead + topk());
    if (lane_index() == 0) {
      metadata[0] = at.source * params_.cap + pick.token;
      metadata[1] = at.source * topk() + kWarpSize - 1 - __clz(ours);
    }
    if (lane_index() < topk()) {
      const uint32_t choice = received * topk() + lane_index();
      metadata[kMetadataHead + lane_index()] = params_.is_expanded ? row : -1;
      out_.choice_rows[choice] = row;
      if (!params_.is_expanded)
        out_.picks.write(choice, is_ours ? pick.expert - params_.first_expert : -1, pick.weight);
    }

    const Answer answer(window_, shape_, pick.token, pick.expert, ours);
    uint32_t number = received, block = 0, place = received;
    if (shape_.returns_per_expert) {  // The combine sees the expanded rows as blocks of an expert's size.
      number = index_.choices_before(at.index) + answer.earlier;
      block = params_.token_rows.quotient(max(row, 0)), place = params_.token_rows.remainder(max(row, 0));
    }
    if (answer.comes_back)
      params_.handle.routes[number] = {block, place, static_cast<uint32_t>(at.source),
                                       answer.return_row | in_cells};
  }

  // An expert that was chosen twice gets the sum.
  __device__ __forceinline__ void write_row_weight(uint32_t row, unsigned lanes, float weight) const {
    float sum = 0;
#pragma unroll 1
    for (; lanes; lanes &= lanes - 1) sum = __fadd_rn(sum, __shfl_sync(kAllLanes, weight, __ffs(lanes) - 1));
    if (lane_index() == 0) out_.picks.weights[row] = sum;
  }

  const CompactRecv& params_;
  const CompactRows& out_;
  const Window& window_;
  const Shape& shape_;
  const EntryList<kSources>& list_;
  const WarpItems warp_items_;
  const Epoch epoch_;
  const CompactIndex index_;
};

// As receive_entries(): the steps for peers whose calls are like this rank's come first.
template <typename Vector, Sources kSources, typename OwnSend, bool kOwnFlags>
__device__ __forceinline__ void receive_compact(const CompactRecv& params) {
  __shared__ Arrivals arrivals;
  const CompactIndex index(params);
  if (warp_index() == kCompactWarps - 1) ptx::fetch_parameters(params);
  index.clear();
  if (!kOwnFlags) arrivals.clear();
  const WarpItems warp_items(gridDim.x);
  ptx::follow_previous_kernel();
  const OwnSend own_send(params.window, params.epoch);
  const EntryList<kSources> list = [&] {
    if constexpr (kOwnFlags) {
      const EntryList<kSources> flagged = list_flagged_entries(params, own_send);
      own_send.count_block();
      if (!LL_EP_UNLIKELY(!flagged.is_whole())) return flagged;
      arrivals.clear();
    }
    return list_entries<kSources>(params, own_send, arrivals);
  }();

  const Epoch epoch = own_send.epoch();
  const ToCompactRows<Vector, kSources> rows(params, list, warp_items, epoch);
  bool is_sound = list.is_whole() && index.mark(list, epoch);
  if constexpr (kOwnFlags) {
    is_sound = rows.template take_flagged_tokens<true>(is_sound);
  } else {
    is_sound = __syncthreads_and(is_sound);
  }
  if (is_sound) rows.take_stamped_tokens();
  if (!kOwnFlags && is_sound && list.any_has_flags())
    is_sound = rows.template take_flagged_tokens<false>(true);
  if (is_sound) return CompactTotals<kSources>(params, list).write(epoch);
  own_send.wait_until_opened();
  spoil_compact_rows(params);
}

}  // namespace ll_ep::internode_ll
