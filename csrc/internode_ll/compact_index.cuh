// How each block of a compact receive learns every token's rows, with no barrier between blocks.
#pragma once

#include "internode_ll/entry_list.cuh"

namespace ll_ep::internode_ll {

// Lists of a bit for each entry, in shared memory. The first has the entries that chose this rank, and the
// others those that chose each local expert. The block marks them, and after one barrier a warp finds a place
// by counting the bits below it. A scan would save that counting, but its barriers slow a small call.
class CompactIndex {
 public:
  LL_EP_PORTABLE static int words_for(const CompactRecv& params) {
    return (params.local_experts + 1) * (params.shape.expert_rows / kWarpSize + 2);
  }

  __device__ __forceinline__ explicit CompactIndex(const CompactRecv& params)
      : params_(params), lists_(params.local_experts + 1) {
    extern __shared__ uint32_t index_memory[];
    counts_ = index_memory;
  }

  // A barrier must follow each of these two. The second is false if a cell never comes.
  __device__ __forceinline__ void clear() const {
#pragma unroll 1
    for (int word = threadIdx.x; word < words_for(params_); word += blockDim.x) counts_[word] = 0;
  }

  template <Sources kSources>
  __device__ __forceinline__ bool mark(const EntryList<kSources>& list, Epoch epoch) const {
    const Window& window = params_.window;
    const int shares = params_.marking_warps, step = shares * kWarpSize;
#pragma unroll 1
    for (int item = uniform_warp_index(); item < window.ranks * shares; item += warps_per_block()) {
      const int source = params_.ranks.remainder(item), share = params_.ranks.quotient(item);
      const int picks = list.entries_of(source) * params_.shape.topk.value, start = list.start_of(source);
      if (!list.has_flags(source)) {
        mark_stamped(advance<Pick>(window.base, window.inbox(slot_of(epoch), source)), start, share, picks);
        continue;
      }
      const uint32_t inbox = params_.cells.inbox(slot_of(epoch), source, window.ranks);
#pragma unroll 1
      for (int first = share * kWarpSize; first < picks; first += step) {
        const int number = first + lane_index();
        Pick pick;
        if (!wait_for_value(window, epoch, source, params_.cells.entry<Pick>(inbox, number), pick,
                            number < picks))
          return false;
        mark_pick(start, number, number < picks ? pick.expert : -1);
      }
    }
    return true;
  }

  __device__ __forceinline__ uint32_t rows_of(int expert) const { return counts_[expert]; }
  __device__ __forceinline__ uint32_t padded_rows_of(int expert) const {
    const Divisor& alignment = params_.alignment;
    return alignment.quotient(rows_of(expert) + alignment.value - 1) * alignment.value;
  }

  // A whole warp calls the rest, for one entry. That, and `start_of`'s expert, may be the one past the last.
  __device__ __forceinline__ uint32_t tokens_before(uint32_t entry) const {
    return __reduce_add_sync(kAllLanes, share_of_marks(0, entry));
  }

  // In the expanded layout.
  __device__ __forceinline__ uint32_t start_of(int expert) const {
    uint32_t rows = 0;
#pragma unroll 1
    for (int earlier = lane_index(); earlier < expert; earlier += kWarpSize) rows += padded_rows_of(earlier);
    return __reduce_add_sync(kAllLanes, rows);
  }

  // Lane k has one of the entry's local experts, or -1, and gets its row. Lanes past top-k share the
  // counting.
  __device__ __forceinline__ int row_of(uint32_t entry, int expert) const {
    const int pick_bits = params_.pick_bits,
              shared_expert = __shfl_sync(kAllLanes, expert, lane_index() & ((1 << pick_bits) - 1));
    uint32_t row = share_of_marks(1 + shared_expert, entry, pick_bits);
#pragma unroll 1
    for (int distance = 1 << pick_bits; entry > kWarpSize && distance < kWarpSize; distance *= 2)
      row += __shfl_xor_sync(kAllLanes, row, distance);
#pragma unroll 1
    for (int first = 0; first < params_.local_experts; first += kWarpSize) {
      const int earlier = first + lane_index(), last = min(expert - first, kWarpSize) - 1;
      const uint32_t ends = inclusive_sum(earlier < params_.local_experts ? padded_rows_of(earlier) : 0);
      row += __shfl_sync(kAllLanes, ends, last) * (last >= 0);
    }
    return expert < 0 ? -1 : static_cast<int>(row);
  }

  __device__ __forceinline__ uint32_t choices_before(uint32_t entry) const {
    const int whole_words = entry / kWarpSize * lists_;
    uint32_t marks = -share_of_marks(0, entry);
#pragma unroll 4
    for (int word = lane_index(); word < whole_words + lists_; word += kWarpSize)
      marks += __popc(bits()[word] & (word < whole_words ? ~0u : bit_of(entry) - 1));
    return __reduce_add_sync(kAllLanes, marks);
  }

 private:
  __device__ __forceinline__ static uint32_t bit_of(uint32_t entry) { return 1u << entry % kWarpSize; }

  // The lists' words take turns, so that all those before an entry's lie together.
  __device__ __forceinline__ uint32_t* bits() const { return counts_ + lists_; }
  __device__ __forceinline__ uint32_t& word_of(int list, uint32_t entry) const {
    return bits()[entry / kWarpSize * lists_ + list];
  }

  __device__ __forceinline__ void mark_stamped(const Pick* sent, int start, int share, int picks) const {
    constexpr int kLoadsInFlight = 8;
    const int step = params_.marking_warps * kWarpSize;
#pragma unroll 1
    for (int first = share * kWarpSize; first < picks; first += kLoadsInFlight * step) {
      int experts[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int number = first + i * step + lane_index();
        experts[i] = number < picks ? sent[number].expert : -1;
      }
      // One copy of the code, since the time goes by instructions that run for the first time.
#pragma unroll 1
      for (int done = 0; done < kLoadsInFlight && first + done * step < picks; ++done) {
        mark_pick(start, first + done * step + lane_index(), experts[0]);
#pragma unroll
        for (int i = 1; i < kLoadsInFlight; ++i) experts[i - 1] = experts[i];
      }
    }
  }

  // A whole warp calls it, for consecutive picks of the source whose entries begin at `start`.
  __device__ __forceinline__ void mark_pick(int start, int number, int expert) const {
    const int entry = expert < 0 ? -1 : start + params_.shape.topk.quotient(number);
    const bool follows_its_like = __shfl_up_sync(kAllLanes, entry, 1) == entry && lane_index() != 0;
    if (expert < 0) return;
    const int local_expert = expert - params_.first_expert;
    const uint32_t bit = bit_of(entry);
    if (!follows_its_like) atomicOr(&word_of(0, entry), bit);  // Atomics on one word take turns.
    if (!(atomicOr(&word_of(1 + local_expert, entry), bit) & bit)) atomicAdd(&counts_[local_expert], 1);
  }

  // Lanes that differ only in their `low_bits` take the same words.
  __device__ __forceinline__ uint32_t share_of_marks(int list, uint32_t entry, int low_bits = 0) const {
    uint32_t marks = 0;
#pragma unroll 1
    for (uint32_t first = (lane_index() >> low_bits) * kWarpSize; first < entry;
         first += kWarpSize * kWarpSize >> low_bits)
      marks += __popc(word_of(list, first) & (first + kWarpSize <= entry ? ~0u : bit_of(entry) - 1));
    return marks;
  }

  const CompactRecv& params_;
  int lists_;
  uint32_t* counts_;
};

}  // namespace ll_ep::internode_ll
