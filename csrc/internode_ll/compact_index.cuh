// How each block of a compact receive learns every token's rows, with no barrier between blocks.
#pragma once

#include "common/block_sum.cuh"
#include "internode_ll/parameters.h"

namespace ll_ep::internode_ll {

// Lists of bits in shared memory. Counting those below a token's gives its place. The first list has the
// entries that chose this rank, the next ones those that chose each local expert, and the last has, rank by
// rank, this rank's own tokens that went there.
class CompactIndex {
 public:
  static int shared_bytes(int most_entries, int local_experts) {
    return ((local_experts + 2) * words_for(most_entries) + local_experts + 1) * sizeof(Word);
  }

  // The whole block calls this, the marks, a barrier, and count().
  __device__ __forceinline__ CompactIndex(int entries, int local_experts, int own_bits)
      : experts_(local_experts),
        list_words_(words_for(entries)),
        size_((local_experts + 1) * list_words_ + words_for(own_bits)) {
    extern __shared__ uint2 index_memory[];
    words_ = reinterpret_cast<Word*>(index_memory);
#pragma unroll 1
    for (int word = threadIdx.x; word < size_; word += blockDim.x) words_[word].bits = 0;
    __syncthreads();
  }

  __device__ __forceinline__ void mark_entry(uint32_t entry, int local_expert) const {
    mark(0, entry), mark(1 + local_expert, entry);
  }
  __device__ __forceinline__ void mark_own(uint32_t bit) const { mark(1 + experts_, bit); }

  __device__ __forceinline__ void count(int alignment) const {
    scan(words_, size_, [&](int word) { return __popc(words_[word].bits); });
    scan(words_ + size_, experts_ + 1, [&](int expert) {
      return expert < experts_ ? ceil_div(rows_of(expert), alignment) * alignment : 0;
    });
  }

  // `entry` may be the one past the last.
  __device__ __forceinline__ uint32_t tokens_before(uint32_t entry) const { return before(0, entry); }
  __device__ __forceinline__ uint32_t choices_before(uint32_t entry) const {
    uint32_t choices = 0;
#pragma unroll 1
    for (int expert = 0; expert < experts_; ++expert) choices += before(1 + expert, entry);
    return choices;
  }
  __device__ __forceinline__ uint32_t own_before(uint32_t bit) const { return before(1 + experts_, bit); }

  __device__ __forceinline__ uint32_t rows_of(int expert) const {
    return list(2 + expert)->before - list(1 + expert)->before;
  }
  // In the expanded layout. Past the last expert, it is where that one's padding ends.
  __device__ __forceinline__ uint32_t start_of(int expert) const { return words_[size_ + expert].before; }
  __device__ __forceinline__ uint32_t row_of(uint32_t entry, int expert) const {
    return start_of(expert) + before(1 + expert, entry);
  }

 private:
  struct Word {
    uint32_t bits, before;
  };

  LL_EP_PORTABLE static int words_for(int bits) { return bits / 32 + 1; }

  __device__ __forceinline__ Word* list(int number) const { return words_ + number * list_words_; }

  __device__ __forceinline__ void mark(int number, uint32_t bit) const {
    atomicOr(&list(number)[bit / 32].bits, 1u << bit % 32);
  }

  __device__ __forceinline__ uint32_t before(int number, uint32_t bit) const {
    const Word word = list(number)[bit / 32];
    return word.before - list(number)->before + __popc(word.bits & ((1u << bit % 32) - 1));
  }

  // Each thread takes a run of the words.
  template <typename Amount>
  __device__ __forceinline__ static void scan(Word* words, int size, Amount amount) {
    const int run = ceil_div(size, blockDim.x), first = threadIdx.x * run, end = min(first + run, size);
    int sum = 0;
#pragma unroll 1
    for (int word = first; word < end; ++word) sum += amount(word);
    sum = block_sum(sum).before;
#pragma unroll 1
    for (int word = first; word < end; ++word) words[word].before = sum, sum += amount(word);
    __syncthreads();
  }

  int experts_, list_words_, size_;
  Word* words_;
};

}  // namespace ll_ep::internode_ll
