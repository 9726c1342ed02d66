// The receive of DeepEP V2's layouts: a row for each token that came, or for each of its experts here, with
// no holes. It also writes the fields of V2's handle, and the way back.
#pragma once

#include "internode_ll/compact_answers.cuh"
#include "internode_ll/compact_index.cuh"
#include "internode_ll/receiving.cuh"

namespace ll_ep::internode_ll {

constexpr int kMetadataHead = 2;  // The columns before a token's expanded rows.

// The whole block calls each step. Those that return false have given up on a cell.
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
        first_expert_(shape_.experts.first_of(window_.rank)),
        index_(list.count(), params.local_experts, places_own_tokens() * window_.ranks * params.tokens) {}

  __device__ __forceinline__ bool make_index() const {
    if (places_own_tokens()) mark_own_tokens();
    if (!__syncthreads_and(list_.is_whole() && mark_entries())) return false;
    index_.count(params_.alignment);
    return true;
  }

  __device__ __forceinline__ bool copy_rows() const {
    const WarpItems items(gridDim.x);
    const auto stamped = [&](Place at, uint32_t piece) { return copy_stamped_piece(at, piece), true; };
    const auto flagged = [&](Place at, uint32_t piece) { return copy_flagged_piece(at, piece); };
    if (list_.any_has_stamps()) list_.template for_each_piece<false>(items, params_.split.pieces, stamped);
    return !list_.any_has_flags() ||
           list_.template for_each_piece<true>(items, params_.flagged_split.pieces, flagged);
  }

  __device__ __forceinline__ void finish() const {
    if (blockIdx.x == 0) write_counts(), close();
    if (places_own_tokens()) write_places();
    blank_spare_tokens();
    if (is_expanded()) blank_padding();
  }

  // No token shows, and the combine is NaN.
  __device__ __forceinline__ static void spoil(const CompactRecv& params) {
    const Shape& shape = params.shape;
    const CompactRows& out = params.out;
    const uint64_t choices = uint64_t{shape.expert_rows} * shape.topk.value;
    const uint64_t last_scale = uint64_t{params.rows - 1} * params.scale_row_stride +
                                uint64_t{shape.scale_words - 1} * params.scale_word_stride;
    spoil_received(params.handle, [&](auto fill) {
      fill(out.values, uint64_t{params.rows} * (shape.value_bytes / sizeof(uint32_t)));
      fill(out.scales, shape.scale_words ? last_scale + 1 : 0);
      fill(out.picks.weights, params.is_expanded ? params.rows : choices);
      fill(out.picks.ids, params.is_expanded ? 0 : choices << out.picks.wide_ids);
      fill(out.choice_rows, choices);
      fill(out.metadata, choices + kMetadataHead * shape.expert_rows);
      fill(out.places, params.tokens * shape.topk.value);
      fill(out.rank_ends, params.window.ranks, 0);
      fill(out.expert_ends, params.local_experts, 0);
      fill(out.counts, params.local_experts, 0);
    });
  }

 private:
  using Place = typename EntryList<kSources>::Place;

  // Lane k has the row of pick k, and `lanes` names each of the token's rows once.
  struct Rows {
    int row;
    unsigned lanes;

    template <typename Visit>
    __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll 1
      for (unsigned rest = lanes; rest; rest &= rest - 1)
        visit(uint64_t(__shfl_sync(kAllLanes, row, __ffs(rest) - 1)));
    }
  };

  __device__ __forceinline__ bool is_expanded() const { return params_.is_expanded; }
  __device__ __forceinline__ int topk() const { return shape_.topk.value; }
  __device__ __forceinline__ static bool places_own_tokens() { return blockIdx.x == gridDim.x - 1; }
  __device__ __forceinline__ static int thread_of_grid() { return blockIdx.x * blockDim.x + threadIdx.x; }
  __device__ __forceinline__ static int grid_threads() { return gridDim.x * blockDim.x; }

  __device__ __forceinline__ char* inbox(int source) const {
    return advance(window_.base, window_.inbox(slot_of(epoch_), source));
  }
  __device__ __forceinline__ uint32_t flagged_inbox(int source) const {
    return params_.cells.inbox(slot_of(epoch_), source, window_.ranks);
  }

  // Each lane that `wants` it gets that pick of the warp's source. Any other gets one of no expert.
  __device__ __forceinline__ bool load_pick(int source, uint32_t number, bool wants, Pick& pick) const {
    bool has_come = true;
    if (list_.has_flags(source)) {
      Cell* const cells = params_.cells.entry<Pick>(flagged_inbox(source), number);
      has_come = wait_for_value(window_, epoch_, source, cells, pick, wants);
    } else if (wants) {
      pick = reinterpret_cast<const Pick*>(inbox(source))[number];
    }
    if (!wants) pick.expert = -1;
    return has_come;
  }

  // A warp takes 32 picks of one source at a time.
  __device__ __forceinline__ bool mark_entries() const {
    const int most_picks = min(list_.count(), params_.cap) * topk();
#pragma unroll 1
    for (int item = uniform_warp_index(); item < ceil_div(most_picks, kWarpSize) * window_.ranks;
         item += warps_per_block()) {
      const int source = item % window_.ranks;
      const uint32_t number = item / window_.ranks * kWarpSize + lane_index();
      const uint32_t start = list_.start_of(source), position = shape_.topk.quotient(number);
      Pick pick;
      if (!load_pick(source, number, position < list_.entries_of(source), pick)) return false;
      if (pick.expert >= 0) index_.mark_entry(start + position, pick.expert - first_expert_);
    }
    return true;
  }

  // The rank whose row comes back for one of this rank's own choices, or -1.
  __device__ __forceinline__ int answering_rank(int choice) const {
    const int expert = params_.handle.sent[choice].expert;
    return shape_.experts.contains(expert) ? shape_.experts.rank_of(expert) : -1;
  }

  __device__ __forceinline__ void mark_own_tokens() const {
#pragma unroll 1
    for (int choice = threadIdx.x; choice < params_.tokens * topk(); choice += blockDim.x)
      if (const int rank = answering_rank(choice); rank >= 0)
        index_.mark_own(rank * params_.tokens + shape_.topk.quotient(choice));
  }

  __device__ __forceinline__ void write_places() const {
#pragma unroll 1
    for (int choice = threadIdx.x; choice < params_.tokens * topk(); choice += blockDim.x) {
      const int token = shape_.topk.quotient(choice);
      int rank = answering_rank(choice);
#pragma unroll 1
      for (int later = choice + 1; shape_.returns_per_expert && later < (token + 1) * topk(); ++later)
        if (answering_rank(later) == rank) rank = -1;
      const uint32_t first = max(rank, 0) * params_.tokens;
      const int place = index_.own_before(first + token) - index_.own_before(first);
      out_.places[choice] = rank < 0 ? -1 : window_.rank * int(params_.cap) + place;
    }
  }

  __device__ __forceinline__ uint32_t routes_before(uint32_t entry) const {
    return shape_.returns_per_expert ? index_.choices_before(entry) : index_.tokens_before(entry);
  }

  // The warp of a token's first piece also writes what goes with its rows.
  __device__ __forceinline__ Rows open_token(Place at, uint32_t piece) const {
    Pick pick;
    load_pick(at.source, at.position * topk() + lane_index(), lane_index() < topk(), pick);
    const unsigned ours = __ballot_sync(kAllLanes, pick.expert >= 0);
    if (!ours) return {};
    const int local_expert = pick.expert < 0 ? -1 : pick.expert - first_expert_;
    const uint32_t received = index_.tokens_before(at.index);
    Rows rows{static_cast<int>(received), 1};
    if (is_expanded()) {
      rows.row = local_expert < 0 ? -1 : int(index_.row_of(at.index, local_expert));
      rows.lanes = ours & __ballot_sync(kAllLanes, !equal_lanes_below(rows.row));
    }
    if (piece != 0) return rows;

    int* const metadata = out_.metadata + received * (kMetadataHead + topk());
    if (lane_index() == 0) {
      metadata[0] = at.source * params_.cap + pick.token;
      metadata[1] = at.source * topk() + kWarpSize - 1 - __clz(ours);
    }
    if (lane_index() < topk()) {
      const uint32_t choice = received * topk() + lane_index();
      metadata[kMetadataHead + lane_index()] = is_expanded() ? rows.row : -1;
      out_.choice_rows[choice] = local_expert < 0 ? -1 : rows.row;
      if (!is_expanded()) out_.picks.write(choice, local_expert, pick.weight);
    }
    if (is_expanded()) write_row_weights(rows, pick.weight);

    const Answer answer(window_, shape_, pick.token, pick.expert, pick.expert < 0 ? -1 : window_.rank);
    const uint32_t row = shape_.returns_per_expert ? rows.row : received;
    if (answer.comes_back)
      params_.handle.routes[routes_before(at.index) + answer.earlier] = {
          row / shape_.expert_rows, row % shape_.expert_rows, static_cast<uint32_t>(at.source),
          answer.return_row | (list_.has_flags(at.source) ? kInCells : 0)};
    return rows;
  }

  // An expert that was chosen twice gets the sum.
  __device__ __forceinline__ void write_row_weights(Rows rows, float weight) const {
    float sum = 0;
#pragma unroll 1
    for (int k = 0; k < topk(); ++k) {
      const float term = __shfl_sync(kAllLanes, weight, k);
      if (__shfl_sync(kAllLanes, rows.row, k) == rows.row) sum = __fadd_rn(sum, term);
    }
    if (rows.lanes >> lane_index() & 1) out_.picks.weights[rows.row] = sum;
  }

  __device__ __forceinline__ char* values_of(uint64_t row) const {
    return out_.values + row * shape_.value_bytes;
  }
  __device__ __forceinline__ uint32_t* scales_of(uint64_t row) const {
    return out_.scales + row * params_.scale_row_stride;
  }

  __device__ __forceinline__ void copy_stamped_piece(Place at, uint32_t piece) const {
    const Rows rows = open_token(at, piece);
    if (!rows.lanes) return;
    const char* const sent =
        advance(inbox(at.source), list_.rows_offset(at.source) + at.position * shape_.row_size);
    RowPiece<Vector> values;
    values.load(sent, params_.split, piece);
    rows.for_each([&](uint64_t row) {
      values.store(values_of(row));
#pragma unroll 1
      for (uint32_t word = piece * kWarpSize + lane_index(); word < shape_.scale_words;
           word += params_.split.pieces.value * kWarpSize)
        scales_of(row)[uint64_t{word} * params_.scale_word_stride] =
            reinterpret_cast<const uint32_t*>(sent + shape_.scales_offset)[word];
    });
  }

  __device__ __forceinline__ bool copy_flagged_piece(Place at, uint32_t piece) const {
    const Rows rows = open_token(at, piece);
    if (!rows.lanes) return true;
    const Flag flag = flag_of(epoch_);
    FlaggedPiece sent(params_.cells, params_.cells.row(flagged_inbox(at.source), at.position),
                      params_.flagged_split, piece, shape_.scale_words, flag);
    bool has_come = wait_for_flags<kDispatch>(
        window_, epoch_, [&] { return sent.load(), sent.has(flag); },
        [&] { return sent.has(flag) ? kNoneLate : at.source; });
    rows.for_each([&](uint64_t row) {
      if (!has_come) return;
      sent.store(values_of(row), scales_of(row), params_.scale_word_stride);
      has_come = sent.copy_more_scales(window_, epoch_, at.source, scales_of(row), params_.scale_word_stride);
    });
    return has_come;
  }

  __device__ __forceinline__ void write_counts() const {
#pragma unroll 1
    for (int expert = threadIdx.x; expert < params_.local_experts; expert += blockDim.x) {
      const int rows = out_.counts[expert] = index_.rows_of(expert);
      out_.expert_ends[expert] = is_expanded() ? index_.start_of(expert) + rows : index_.start_of(expert + 1);
      params_.cumulative_counts.add(expert, rows);
    }
  }

  // As close_receive().
  __device__ __forceinline__ void close() const {
    const Handle& handle = params_.handle;
    if (threadIdx.x == 0)
      *handle.route_count() =
          routes_before(list_.count()) | (list_.any_has_flags() && !list_.any_has_stamps() ? kInCells : 0);
    mark_drained<kDispatch>(window_, epoch_);
    if (uniform_warp_index() >= peer_warps(window_)) return;
    const int source = min(static_cast<int>(threadIdx.x), window_.ranks - 1);
    const uint32_t start = list_.start_of(source), end = start + list_.entries_of(source);
    if (source != threadIdx.x) return;
    out_.rank_ends[source] = index_.tokens_before(end);
    if (!handle.remote_routes) return;
    handle.remote_routes[source].first = routes_before(start);
    handle.remote_routes[source].count = routes_before(end) - routes_before(start);
  }

  __device__ __forceinline__ void blank_spare_tokens() const {
    const uint32_t received = index_.tokens_before(list_.count()), columns = kMetadataHead + topk();
#pragma unroll 1
    for (uint32_t choice = received * topk() + thread_of_grid(); choice < shape_.expert_rows * topk();
         choice += grid_threads()) {
      out_.choice_rows[choice] = -1;
      if (!is_expanded()) out_.picks.write(choice, -1, 0.0f);
    }
    fill_with_nan(out_.metadata + received * columns, (shape_.expert_rows - received) * columns,
                  thread_of_grid(), grid_threads());
  }

  // The weights always, and the rows only if the caller asks: they may be many times those that came.
  __device__ __forceinline__ void blank_padding() const {
    const uint32_t used = index_.start_of(params_.local_experts);
    fill_with_nan(out_.picks.weights + used, params_.rows - used, thread_of_grid(), grid_threads(), 0);
    const int threads = params_.zeroes_padding ? kWarpSize : 1, thread = lane_index() % threads;
#pragma unroll 1
    for (int item = thread_of_grid() / threads; item < params_.local_experts * (params_.alignment - 1);
         item += grid_threads() / threads) {
      const int expert = item % params_.local_experts;
      const uint32_t row = index_.start_of(expert) + index_.rows_of(expert) + item / params_.local_experts;
      if (row >= index_.start_of(expert + 1)) continue;
      if (thread == 0) out_.picks.weights[row] = 0;
      if (!params_.zeroes_padding) continue;
      fill_with_nan(values_of(row), shape_.value_bytes / sizeof(uint32_t), thread, threads, 0);
#pragma unroll 1
      for (uint32_t word = thread; word < shape_.scale_words; word += threads)
        scales_of(row)[uint64_t{word} * params_.scale_word_stride] = 0;
    }
  }

  const CompactRecv& params_;
  const CompactRows& out_;
  const Window& window_;
  const Shape& shape_;
  const EntryList<kSources>& list_;
  const Epoch epoch_;
  const int first_expert_;
  const CompactIndex index_;
};

}  // namespace ll_ep::internode_ll
