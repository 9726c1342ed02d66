// In place of NVSHMEM's header: the calls that csrc/comm/nvshmem_link.cuh makes, which here fill a queue.
#pragma once

#undef uint64_t
#include "queue.cuh"

extern "C" {
__constant__ ll_ep::simulated::Network simulated_network;
}

enum { NVSHMEM_SIGNAL_SET, NVSHMEM_SIGNAL_ADD };
enum { NVSHMEM_CMP_EQ, NVSHMEM_CMP_GE };

namespace ll_ep::simulated {

constexpr uint32_t kChunksPerFence = kChunks / 16;

struct Message {
  void* target;
  const void* source;
  uint64_t bytes;
  LibraryWord* word;
  uint64_t value;
  int operation, pe;
};

// One step in 8 is late by up to the limit, and the rest by a sixteenth of that.
inline __device__ uint64_t delay_ns(const Network& network, uint64_t draw) {
  if (!network.most_delay_ns) return 0;
  uint64_t bits = (draw + network.seed) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 31) * 0xd6e8feb86659fd93 >> 32;
  return bits / 8 % (1 + network.most_delay_ns / (bits % 8 ? 16 : 1));
}

// One thread calls it, or a whole warp.
template <int kLanes>
__device__ void post(const Message& message, bool blocks) {
  const Network network = simulated_network;
  const int rank = (reinterpret_cast<char*>(message.word) - network.arena) / network.part_bytes;
  const int64_t to_peer = (message.pe - rank) * static_cast<int64_t>(network.part_bytes);
  Queue& queue = network.queue(rank);
  const int lane = kLanes == 1 ? 0 : lane_index();
  const uint32_t count = max(ceil_div(message.bytes, kChunkBytes), 1);
  const uint64_t wire_ns = max(message.bytes * 1000 / network.bytes_per_us, network.message_ns);
  uint64_t first = 0, start_ns = 0;
  if (lane == 0) {
    first = atomicAdd(&queue.tickets, uint64_t{count});
    atomicMax(&queue.wire_free_at_ns, ptx::wall_clock_ns());
    start_ns = atomicAdd(&queue.wire_free_at_ns, wire_ns);
  }
  if (kLanes > 1) first = __shfl_sync(kAllLanes, first, 0), start_ns = __shfl_sync(kAllLanes, start_ns, 0);

  const uint64_t chunk_ns = wire_ns / count;
  // A real NIC is told of a message at once, so its caller should not wait for each chunk in turn.
  for (uint32_t batch = 0; batch < count; batch += kChunksPerFence) {
    const uint32_t end = min(batch + kChunksPerFence, count);
    for (bool is_taken = true; is_taken;) {
      is_taken = false;
#pragma unroll 4
      for (uint64_t ticket = first + batch + lane; ticket < first + end; ticket += kLanes)
        is_taken |= ptx::load_relaxed(&queue.chunk(ticket).turn) != Queue::free_turn(ticket);
    }
    for (uint32_t index = batch + lane; index < end; index += kLanes) {
      const uint64_t ticket = first + index, offset = uint64_t{index} * kChunkBytes;
      const uint64_t draw = 2 * (ticket * kMaxRanks + rank);
      Chunk& chunk = queue.chunk(ticket);
      chunk.target = static_cast<char*>(message.target) + to_peer + offset;
      chunk.source = static_cast<const char*>(message.source) + offset;
      chunk.bytes = min(message.bytes - offset, uint64_t{kChunkBytes}), chunk.earlier_chunks = index;
      chunk.copy_at_ns = start_ns + chunk_ns * index + delay_ns(network, draw);
      chunk.signal_at_ns = start_ns + wire_ns + network.latency_ns + delay_ns(network, draw + 1);
      char* const word = reinterpret_cast<char*>(message.word) + to_peer;
      chunk.word = index + 1 == count ? reinterpret_cast<uint64_t*>(word) : nullptr;
      chunk.value = message.value, chunk.adds = message.operation == NVSHMEM_SIGNAL_ADD;
    }
    if (kLanes > 1) __syncwarp();
    ptx::fence_between_blocks();
    for (uint64_t ticket = first + batch + lane; ticket < first + end; ticket += kLanes)
      ptx::store_relaxed(&queue.chunk(ticket).turn, Queue::free_turn(ticket) + 1);
  }
  if (kLanes > 1) __syncwarp();
  while (blocks && !queue.is_done(first + count - 1)) __nanosleep(50);
}

}  // namespace ll_ep::simulated

inline __device__ void nvshmem_putmem_signal_nbi(void* target, const void* source, size_t bytes,
                                                 LibraryWord* word, uint64_t value, int operation, int pe) {
  ll_ep::simulated::post<1>({target, source, bytes, word, value, operation, pe}, false);
}

inline __device__ bool nvshmem_uint64_test(LibraryWord* word, int comparison, uint64_t value) {
  const uint64_t found = ll_ep::ptx::load_acquire(reinterpret_cast<uint64_t*>(word));
  return comparison == NVSHMEM_CMP_EQ ? found == value : found >= value;
}
