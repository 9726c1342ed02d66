// Sums each token's returned rows in FP32 and in top-k order. A rank's one row for a token comes weighted
// already.
#pragma once

#include "common/nan_fill.cuh"
#include "internode_ll/combine_formats.cuh"
#include "internode_ll/flags.cuh"
#include "internode_ll/kernels.h"

namespace ll_ep::internode_ll {

// What a returned row stands for.
enum class Returned { kPerExpert, kPerRank, kPerRankWeightedAtDispatch };

// One of a token's top-k choices, in lane k, as loaded.
struct Choice {
  RawId id;
  Sent sent{-1};
  float weight = 0;
  Pick dispatched{-1};
};

// Where its row lies. An absent row counts as zeros and is weighed by zero, whatever its weight holds.
// That of a bad id is weighed by NaN.
struct Term {
  uint32_t place;  // In lines, or in cells.
  float weight;
};

constexpr Term kAbsent{0, 0.0f};

// How a lane reads its `Sum` of rows that came as they were.
template <typename Vector, typename OutputPair>
class PlainRows {
 public:
  using Sum = Vector;
  using Pair = OutputPair;
  using Held = Vector;
  static constexpr bool kInCells = false;
  static constexpr int kInFlight = 8;
  static constexpr Lines kChunkSize = sizeof(Vector) * kWarpSize / kLineBytes;

  __device__ __forceinline__ PlainRows(const CombineRecv& params, uint32_t, bool in_row)
      : column_(ptx::pinned(params.window.base + (in_row ? lane_index() * sizeof(Vector) : 0))) {}

  __device__ __forceinline__ static Held zeros() { return {}; }

  __device__ __forceinline__ Held load(Lines place) const {
    Vector held{};
    if (place != kAbsent.place) held = ptx::load_streaming(advance<Vector>(column_, place));
    return held;
  }

  template <int kPairs>
  __device__ __forceinline__ static void decode(const Held& held, float2 (&pairs)[kPairs]) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) pairs[i] = Pair::unpack(reinterpret_cast<const uint32_t*>(&held)[i]);
  }

 private:
  char* column_;
};

// The same for a format of combine_formats.cuh.
template <typename Encoded>
class EncodedRows {
 public:
  using Sum = uint4;
  using Pair = Bf16Pair;
  using Held = Encoded;
  static constexpr bool kInCells = false;
  static constexpr int kInFlight = Encoded::kRowsInFlight;
  static constexpr Lines kChunkSize = 0;

  __device__ __forceinline__ EncodedRows(const CombineRecv& params, uint32_t vector, bool in_row)
      : params_(&params), vector_(in_row ? vector : 0) {}

  __device__ __forceinline__ static Held zeros() { return Encoded::zeros(); }

  __device__ __forceinline__ Held load(Lines place) const {
    if (place == kAbsent.place) return zeros();
    return Encoded::load(advance(params_->window.base, place), vector_, params_->shape.hidden);
  }

  __device__ __forceinline__ static void decode(const Held& held, Decoded& pairs) { held.decode(pairs); }

 private:
  const CombineRecv* params_;
  uint32_t vector_;
};

// The same for rows that came in cells, as vectors of `Rows` or as single words of those.
template <typename Rows>
class FlaggedRows {
 public:
  using Sum = typename Rows::Sum;
  using Pair = typename Rows::Pair;
  using Held = Flagged<typename Rows::Held>;
  static constexpr bool kInCells = true;
  static constexpr int kInFlight = Rows::kInFlight;

  __device__ __forceinline__ FlaggedRows(const CombineRecv& params, uint32_t vector, bool in_row)
      : column_(ptx::pinned(params.cells.first + (in_row ? cell_of(vector) : 0))) {}

  __device__ __forceinline__ Held load(uint32_t place, Flag flag) const {
    Held held(Rows::zeros(), flag);
    if (place != kAbsent.place) held.load(column_ + place);
    return held;
  }

  template <typename Pairs>
  __device__ __forceinline__ static void decode(const Held& held, Pairs& pairs) {
    Rows::decode(held.value(), pairs);
  }

 private:
  __device__ __forceinline__ static uint32_t cell_of(uint32_t vector) {
    if (sizeof(Sum) == sizeof(uint4)) return cell_of_vector(vector);
    return cell_of_vector(vector / 4) + vector % 4 / 2 * kToSecondPair + vector % 2;
  }

  Cell* column_;
};

template <Returned kReturned>
__device__ __forceinline__ Choice load_choice(const CombineRecv& params, int item) {
  const int token = params.chunks.quotient(item);
  if (token >= params.tokens || lane_index() >= params.shape.topk.value) return {};
  const uint32_t index = token * params.shape.topk.value + lane_index();
  if constexpr (kReturned == Returned::kPerRank) {
    const Sent sent = params.handle.sent[index];
    return {{sent.expert}, sent, 1.0f};
  } else if constexpr (kReturned == Returned::kPerExpert) {
    return {params.ids.load(index), params.handle.sent[index], params.weights[index]};
  } else {
    return {params.ids.load(index), params.handle.sent[index], params.weights[index],
            params.handle.choices[index]};
  }
}

template <typename Rows>
__device__ __forceinline__ uint32_t place_of(const CombineRecv& params, Epoch epoch, int item, int expert,
                                             uint32_t row) {
  const bool depends_on_writer = Rows::kInCells ? params.cells.rows_per_token : params.window.writer_region;
  const int writer = LL_EP_UNLIKELY(depends_on_writer) ? params.shape.experts.rank_of(max(expert, 0)) : 0;
  if constexpr (Rows::kInCells) {
    return params.cells.combine_slot(slot_of(epoch)) +
           params.cells.returned_row(row, params.shape.topk, writer) * params.cells.row_size;
  } else {
    return params.window.combine_rows(slot_of(epoch), writer) + row * params.shape.row_size +
           params.chunks.remainder(item) * Rows::kChunkSize;
  }
}

// The peers have applied the dispatch's weights, so a sum for any other choices cannot be made.
template <typename Rows>
__device__ __forceinline__ Term find_summed_term(const CombineRecv& params, Epoch epoch, int item,
                                                 const Choice& choice) {
  const int expert = params.ids.narrow(choice.id);
  const bool is_valid = params.shape.experts.contains(expert);
  const bool is_same =
      (is_valid || expert == -1 ? expert : Ids::kInvalid) == choice.dispatched.expert &&
      (!is_valid || __float_as_uint(choice.weight) == __float_as_uint(choice.dispatched.weight));
  if (LL_EP_UNLIKELY(!is_same))
    report_bad_id(params.window, Phase::kCombineReceive, epoch, params.chunks.quotient(item),
                  params.ids.whole(choice.id), Cause::kOtherChoices);
  if (!is_same || !is_valid) return {kAbsent.place, is_same && expert == -1 ? kAbsent.weight : nan_weight()};
  if (choice.sent.return_row == Sent::kSummed) return Term{kAbsent};
  return {place_of<Rows>(params, epoch, item, expert, choice.sent.return_row), 1.0f};
}

template <typename Rows, Returned kReturned>
__device__ __forceinline__ Term find_term(const CombineRecv& params, Epoch epoch, int item,
                                          const Choice& choice) {
  if constexpr (kReturned == Returned::kPerRankWeightedAtDispatch)
    return find_summed_term<Rows>(params, epoch, item, choice);
  const Shape& shape = params.shape;
  const int expert = params.ids.narrow(choice.id);
  uint32_t row = choice.sent.return_row;
  bool was_sent = true;
  // An expert that was chosen twice returned one row.
  if (LL_EP_UNLIKELY(__any_sync(kAllLanes, expert != choice.sent.expert))) {
    int sent_at = -1;
#pragma unroll 1
    for (int k = 0; k < shape.topk.value; ++k)
      if (__shfl_sync(kAllLanes, static_cast<int>(choice.sent.expert), k) == expert) sent_at = k;
    row = __shfl_sync(kAllLanes, row, sent_at);
    was_sent = sent_at >= 0;
    if (!was_sent && expert != -1)
      report_bad_id(params.window, Phase::kCombineReceive, epoch, params.chunks.quotient(item),
                    params.ids.whole(choice.id));
  }
  const uint32_t place = place_of<Rows>(params, epoch, item, expert, row);
  if (was_sent && shape.experts.contains(expert)) return {place, choice.weight};
  return {kAbsent.place, expert == -1 ? kAbsent.weight : nan_weight()};
}

// The rank of the lane's choice, or -1. It loads the id again, since the usual path has no register to keep
// it in.
template <Returned kReturned>
__device__ __forceinline__ int writer_of(const CombineRecv& params, int item) {
  const int expert = params.ids.narrow(load_choice<kReturned>(params, item).id);
  return params.shape.experts.contains(expert) ? params.shape.experts.rank_of(expert) : -1;
}

// Loads the rows of the terms from lane `first` on. False if they have flags, and one never arrives.
template <Returned kReturned, typename Rows>
__device__ __forceinline__ bool load_terms(const CombineRecv& params, Epoch epoch, int item, const Rows& rows,
                                           const Term& term, int first,
                                           typename Rows::Held (&held)[Rows::kInFlight]) {
  if constexpr (Rows::kInCells) {
    const auto poll = [&] {
#pragma unroll
      for (int i = 0; i < Rows::kInFlight; ++i)
        held[i] = rows.load(__shfl_sync(kAllLanes, term.place, first + i), flag_of(epoch));
      bool arrived = true;
#pragma unroll
      for (const auto& row : held) arrived &= row.has(flag_of(epoch));
      return arrived;
    };
    return wait_for_flags<kCombine>(params.window, epoch, poll, [&] {
      unsigned lacking = 0;
#pragma unroll
      for (int i = 0; i < Rows::kInFlight; ++i) lacking |= !held[i].has(flag_of(epoch)) << i;
      const bool is_late = __reduce_or_sync(kAllLanes, lacking) << first >> lane_index() & 1;
      return is_late ? writer_of<kReturned>(params, item) : kNoneLate;
    });
  } else {
#pragma unroll
    for (int i = 0; i < Rows::kInFlight; ++i)
      held[i] = rows.load(__shfl_sync(kAllLanes, term.place, first + i));
    __syncwarp();  // Keeps the compiler from sinking loads into the arithmetic.
    return true;
  }
}

// It is NaN, and `lacks_a_row` is set, if a row never arrives.
template <Returned kReturned, typename Rows, typename Start>
__device__ __forceinline__ typename Rows::Sum weighted_sum(const CombineRecv& params, Epoch epoch, int item,
                                                           const Rows& rows, Term term, bool& lacks_a_row,
                                                           Start start) {
  constexpr int kPairs = sizeof(typename Rows::Sum) / sizeof(uint32_t);
  float2 sums[kPairs] = {};
  start(sums);
  int first = 0;
#pragma unroll 1
  do {
    typename Rows::Held held[Rows::kInFlight];
    if (!load_terms<kReturned>(params, epoch, item, rows, term, first, held))
      lacks_a_row = true, term = {kAbsent.place, nan_weight()};
    // Narrow ones need more: every weight waits for them all, through a zero that the compiler cannot know.
    uint32_t zero = 0;
    if constexpr (std::is_same_v<typename Rows::Held, uint32_t>) {
      zero = threadIdx.y;
#pragma unroll
      for (const uint32_t word : held) zero &= word;
    }
#pragma unroll
    for (int i = 0; i < Rows::kInFlight; ++i) {
      const float weight =
          __uint_as_float(__shfl_sync(kAllLanes, __float_as_uint(term.weight), first + i) | zero);
      float2 values[kPairs];
      Rows::decode(held[i], values);
#pragma unroll
      for (int j = 0; j < kPairs; ++j) sums[j] = add_product(sums[j], values[j], weight);
    }
  } while ((first += Rows::kInFlight) < params.shape.topk.value);
  union {
    typename Rows::Sum sum;
    uint32_t pair[kPairs];
  } rounded;
#pragma unroll
  for (int j = 0; j < kPairs; ++j) rounded.pair[j] = Rows::Pair::pack(sums[j]);
  return rounded.sum;
}

// Then every token is NaN, and not only those that chose the missing peer: that one may yet write its rows,
// on top of those of any later call.
__device__ __forceinline__ bool is_lost(const Window& window, const bool* present) {
  bool lost = false;
#pragma unroll 1
  for (int first = 0; first < window.ranks; first += kWarpSize) {
    const int peer = min(first + lane_index(), window.ranks - 1);
    lost |= !present[peer] & !may_be_absent(window, kCombine, peer);
  }
  return __any_sync(kAllLanes, lost);
}

// The vector of an item's token that a lane sums.
template <typename Rows>
struct Column {
  Rows rows;
  typename Rows::Sum* out;
  bool is_in_row;
};

template <typename Rows>
__device__ __forceinline__ Column<Rows> column_of(const CombineRecv& params, int item) {
  using Vector = typename Rows::Sum;
  const uint32_t row_vectors = params.shape.hidden * sizeof(uint16_t) / sizeof(Vector);
  const uint32_t vector = params.chunks.remainder(item) * kWarpSize + lane_index();
  Vector* out = reinterpret_cast<Vector*>(params.out) + (params.chunks.quotient(item) * row_vectors + vector);
  // Other kernels lack the registers.
  if constexpr (std::is_same_v<Vector, uint32_t> || Rows::kInCells) out = ptx::pinned(out);
  return {Rows(params, vector, vector < row_vectors), out, vector < row_vectors};
}

struct NoBiases {
  template <typename Column, typename Sums>
  __device__ __forceinline__ void add(const Column&, Sums&) const {}
};

template <typename Rows, Returned kReturned, typename OwnSend, typename Biases = NoBiases>
__device__ __forceinline__ void receive_combine(const CombineRecv& params, Biases biases = {}) {
  using Vector = typename Rows::Sum;
  __shared__ bool present[kMaxRanks];
  const Shape& shape = params.shape;
  const WarpItems warp_items(gridDim.x);
  const int items = params.tokens * params.chunks.value;
  Column<Rows> column = column_of<Rows>(params, warp_items.first);  // Not behind the barrier.

  if (warp_index() == (Rows::kInCells ? 1 : params.window.ranks)) ptx::fetch_parameters(params);
  ptx::follow_previous_kernel();
  const OwnSend own_send(params.window, params.epoch);
  const Epoch epoch = own_send.epoch();
  const Choice first_choice = load_choice<kReturned>(params, warp_items.first);
  bool saw_absence = false;
  if constexpr (Rows::kInCells) {
    if (threadIdx.x < params.window.ranks) {
      const Verdict verdict = watch_header<kCombine>(params.window, threadIdx.x, own_send, shape.signature,
                                                     params.handle.epoch, params.waited_ns);
      present[threadIdx.x] = verdict.is_present, saw_absence = !verdict.is_present;
    }
  } else {
    watch_peers<kCombine>(params.window, own_send, params.shape.signature, params.handle.epoch,
                          params.waited_ns, [&](int peer, bool is_present, const Header&) {
                            if (lane_index() == 0) present[peer] = is_present;
                            saw_absence |= !is_present;
                          });
  }
  Term term;
  if (warp_items.first < items)
    term = find_term<Rows, kReturned>(params, epoch, warp_items.first, first_choice);
  // The vote shows the compiler that warps stay together, or each later shuffle would test for that.
  const bool any_absent = __any_sync(kAllLanes, __syncthreads_or(saw_absence));
  own_send.count_block();

  bool lacks_a_row = false;
#pragma unroll 1
  for (int item = warp_items.first; item < items;) {
    if (LL_EP_UNLIKELY(any_absent)) {
      if (const int writer = writer_of<kReturned>(params, item); writer >= 0 && !present[writer])
        term = Term{kAbsent};
      if (is_lost(params.window, present)) term = {kAbsent.place, nan_weight()};
    }
    if (Rows::kInCells && lacks_a_row) term = {kAbsent.place, nan_weight()};
    const Vector sum = weighted_sum<kReturned>(params, epoch, item, column.rows, term, lacks_a_row,
                                               [&](auto& sums) { biases.add(column, sums); });
    if (column.is_in_row) *column.out = sum;
    item += warp_items.step;
    if (item >= items) break;
    term = find_term<Rows, kReturned>(params, epoch, item, load_choice<kReturned>(params, item));
    column = column_of<Rows>(params, item);
  }
  // A hook that comes too late finds a later call in its slot.
  if (!any_absent || own_send.is_in_its_slot(epoch)) mark_drained<kCombine>(params.window, epoch);
}

inline Returned returned_by(const Shape& shape) {
  if (shape.is_token_major()) return Returned::kPerRank;
  return shape.is_weighted ? Returned::kPerRankWeightedAtDispatch : Returned::kPerExpert;
}

}  // namespace ll_ep::internode_ll
