// The receive of DeepEP V2's layouts: a row for each token that came, or for each of its experts here, with
// no holes. It also writes the fields of V2's handle, and the way back.
#pragma once

#include "internode_ll/compact_answers.cuh"
#include "internode_ll/compact_totals.cuh"

namespace ll_ep::internode_ll {

// Lane k holds pick k of a token.
struct TokenPicks {
  Pick pick;
  unsigned ours = 0;  // The lanes whose expert is on this rank.

  __device__ __forceinline__ static uint32_t number(const Shape& shape, uint32_t position) {
    return position * shape.topk.value + min(lane_index(), shape.topk.value - 1);
  }
  __device__ __forceinline__ void take(const Shape& shape, Pick own) {
    pick = own, ours = __ballot_sync(kAllLanes, (own.expert >= 0) & (lane_index() < shape.topk.value));
  }
  __device__ __forceinline__ bool is_ours() const { return ours >> lane_index() & 1; }
};

// Some warps copy a piece of a token's row each, while others write all that goes with a token.
// A step that returns false has given up on a cell.
template <typename Vector, Sources kSources>
class ToCompactRows {
 public:
  __device__ __forceinline__ ToCompactRows(const CompactRecv& params, const EntryList<kSources>& list,
                                           Epoch epoch)
      : params_(params),
        out_(params.out),
        window_(params.window),
        shape_(params.shape),
        list_(list),
        epoch_(epoch),
        index_(params) {}

  // With `kMeets`, the whole block calls it in place of the barrier after the index's marks. Each warp then
  // comes to that barrier with its first piece, or its first token to record, already loaded.
  template <bool kFlagged, bool kMeets>
  __device__ __forceinline__ bool copy_rows(WarpItems items, TokenPicks& to_record, bool is_sound) const {
    const Divisor& pieces = (kFlagged ? params_.flagged_split : params_.split).pieces;
    const int count = list_.count() * pieces.value;
    if (kMeets && is_sound && first_to_record() < list_.count())
      is_sound = load_picks(list_.find(first_to_record()), to_record);
    if (kMeets && items.first >= count) return ptx::all_at_barrier(is_sound);
#pragma unroll 1
    for (int item = items.first; item < count; item += items.step) {
      const Place at = list_.find(pieces.quotient(item));
      const bool takes = is_sound && list_.has_flags(at.source) == kFlagged;
      const auto meet = [&](bool has_come) {
        is_sound &= has_come;
        return kMeets && item == items.first ? ptx::all_at_barrier(is_sound) : is_sound;
      };
      if constexpr (kFlagged) {
        is_sound = copy_flagged_piece(at, pieces.remainder(item), takes, meet);
      } else {
        is_sound = copy_stamped_piece(at, pieces.remainder(item), takes, meet);
      }
      if (!is_sound) break;
    }
    return is_sound;
  }

  __device__ __forceinline__ bool record_tokens(TokenPicks picks) const {
#pragma unroll 1
    for (uint32_t entry = first_to_record(); entry < list_.count(); entry += gridDim.x * warps_per_block()) {
      const Place at = list_.find(entry);
      if (entry != first_to_record() && !load_picks(at, picks)) return false;
      if (picks.ours) record_token(at, picks);
    }
    return true;
  }

 private:
  using Place = typename EntryList<kSources>::Place;

  __device__ __forceinline__ int topk() const { return shape_.topk.value; }

  // The warps between those that write the totals and those that copy first.
  __device__ __forceinline__ static uint32_t first_to_record() {
    const int place = uniform_warp_index() - CompactTotals<kSources>::kWarps;
    return (place < 0 ? place + warps_per_block() : place) * gridDim.x + blockIdx.x;
  }

  __device__ __forceinline__ char* stamped_inbox(Place at) const {
    return advance(window_.base, window_.inbox(slot_of(epoch_), at.source));
  }
  __device__ __forceinline__ uint32_t flagged_inbox(Place at) const {
    return params_.cells.inbox(slot_of(epoch_), at.source, window_.ranks);
  }
  __device__ __forceinline__ Pick stamped_pick(Place at) const {
    return reinterpret_cast<const Pick*>(stamped_inbox(at))[TokenPicks::number(shape_, at.position)];
  }
  __device__ __forceinline__ Cell* flagged_pick(Place at) const {
    return params_.cells.entry<Pick>(flagged_inbox(at), TokenPicks::number(shape_, at.position));
  }

  __device__ __forceinline__ bool load_picks(Place at, TokenPicks& picks) const {
    Pick pick;
    if (!list_.has_flags(at.source)) {
      pick = stamped_pick(at);
    } else if (!wait_for_value(window_, epoch_, at.source, flagged_pick(at), pick)) {
      return false;
    }
    picks.take(shape_, pick);
    return true;
  }

  // Each lane gets the row of its pick, and `lanes` names each of the token's rows once.
  struct Rows {
    int row;
    unsigned lanes;

    template <typename Visit>
    __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll 1
      for (unsigned rest = lanes; rest; rest &= rest - 1) visit(__shfl_sync(kAllLanes, row, __ffs(rest) - 1));
    }
  };

  __device__ __forceinline__ Rows rows_of(Place at, const TokenPicks& picks) const {
    if (!params_.is_expanded) return {static_cast<int>(index_.tokens_before(at.index)), 1};
    const int row = index_.row_of(at.index, picks.is_ours() ? picks.pick.expert - params_.first_expert : -1);
    return {row, picks.ours & __ballot_sync(kAllLanes, !equal_lanes_below(row))};
  }

  template <typename Meet>
  __device__ __forceinline__ bool copy_stamped_piece(Place at, uint32_t piece, bool takes, Meet meet) const {
    const Lines rows = kSources == Sources::kPlain ? shape_.rows_offset : list_.rows_offset(at.source);
    const char* const sent = advance(stamped_inbox(at), rows + at.position * shape_.row_size);
    const uint32_t* const scales = reinterpret_cast<const uint32_t*>(sent + shape_.scales_offset);
    TokenPicks picks;
    RowPiece<Vector> values;
    if (takes) picks.take(shape_, stamped_pick(at));
    if (picks.ours) values.load(sent, params_.split, piece);
    if (!meet(true)) return false;
    if (!picks.ours) return true;
    rows_of(at, picks).for_each([&](uint32_t row) {
      values.store(values_of(params_, row));
#pragma unroll 1
      for (uint32_t word = piece * kWarpSize + lane_index(); word < shape_.scale_words;
           word += params_.split.pieces.value * kWarpSize)
        scales_of(params_, row)[uint64_t{word} * params_.scale_word_stride] = scales[word];
    });
    return true;
  }

  template <typename Meet>
  __device__ __forceinline__ bool copy_flagged_piece(Place at, uint32_t piece, bool takes, Meet meet) const {
    const Flag flag = flag_of(epoch_);
    FlaggedPiece sent(params_.cells, params_.cells.row(flagged_inbox(at), at.position), params_.flagged_split,
                      piece, shape_.scale_words, flag);
    TokenPicks picks;
    bool arrived;
    const auto poll = [&] {
      Flagged<Pick> pick;
      pick.load(flagged_pick(at));
      sent.load();
      picks.take(shape_, pick.value());
      return arrived = pick.has(flag) & (sent.has(flag) | !picks.ours);
    };
    const auto late_peer = [&] { return arrived ? kNoneLate : at.source; };
    bool has_come = meet(!takes || wait_for_flags<kDispatch>(window_, epoch_, poll, late_peer));
    if (!has_come || !picks.ours) return has_come;
    rows_of(at, picks).for_each([&](uint32_t row) {
      uint32_t* const scales = scales_of(params_, row);
      sent.store(values_of(params_, row), scales, params_.scale_word_stride);
      has_come =
          has_come && sent.copy_more_scales(window_, epoch_, at.source, scales, params_.scale_word_stride);
    });
    return has_come;
  }

  __device__ __forceinline__ void record_token(Place at, const TokenPicks& picks) const {
    const auto [pick, ours] = picks;
    const bool is_ours = picks.is_ours();
    const Rows rows = rows_of(at, picks);
    const uint32_t received = params_.is_expanded ? index_.tokens_before(at.index) : rows.row;
    const int row = is_ours ? rows.row : -1;
    if (params_.is_expanded) write_row_weights(rows, picks);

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
    const uint32_t in_cells = list_.has_flags(at.source) ? kInCells : 0;
    if (answer.comes_back)
      params_.handle.routes[number] = {block, place, static_cast<uint32_t>(at.source),
                                       answer.return_row | in_cells};
  }

  // An expert that was chosen twice gets the sum.
  __device__ __forceinline__ void write_row_weights(Rows rows, const TokenPicks& picks) const {
    float sum = picks.pick.weight;
#pragma unroll 1
    for (unsigned repeats = picks.ours & ~rows.lanes; LL_EP_UNLIKELY(repeats); repeats &= repeats - 1) {
      const float term = __shfl_sync(kAllLanes, picks.pick.weight, __ffs(repeats) - 1);
      if (__shfl_sync(kAllLanes, rows.row, __ffs(repeats) - 1) == rows.row) sum = __fadd_rn(sum, term);
    }
    if (rows.lanes >> lane_index() & 1) out_.picks.weights[rows.row] = sum;
  }

  const CompactRecv& params_;
  const CompactRows& out_;
  const Window& window_;
  const Shape& shape_;
  const EntryList<kSources>& list_;
  const Epoch epoch_;
  const CompactIndex index_;
};

// As receive_entries(): the steps for peers whose calls are like this rank's come first.
template <typename Vector, Sources kSources, typename OwnSend, bool kOwnFlags>
__device__ __forceinline__ void receive_compact(const CompactRecv& params) {
  __shared__ Arrivals arrivals;
  const CompactIndex index(params);
  if (warp_index() == warps_per_block() - 1) ptx::fetch_parameters(params);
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
  const ToCompactRows<Vector, kSources> rows(params, list, epoch);
  TokenPicks to_record;
  const bool is_marked = list.is_whole() && index.mark(list, epoch);
  if (rows.template copy_rows<kOwnFlags, true>(warp_items, to_record, is_marked) &&
      rows.record_tokens(to_record)) {
    CompactTotals<kSources>(params, list).write(epoch);
    const bool has_others = kOwnFlags ? list.any_has_stamps() : list.any_has_flags();
    if (!has_others || rows.template copy_rows<!kOwnFlags, false>(warp_items, to_record, true)) return;
  }
  own_send.wait_until_opened();
  spoil_compact_rows(params);
}

}  // namespace ll_ep::internode_ll
