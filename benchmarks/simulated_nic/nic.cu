// Every rank's NIC, as a block of a kernel that runs beside the ranks' own. A warp is a worker.
#include "queue.cuh"

namespace ll_ep::simulated {

// So that a host that fails before it stops the NICs cannot leave the GPU stuck.
constexpr uint64_t kMostIdleNs = 20'000'000'000;

__device__ void sleep_until(uint64_t time_ns) {
  while (ptx::wall_clock_ns() < time_ns) __nanosleep(50);
}

__device__ bool is_posted(const Network& network, Queue& queue, uint64_t ticket) {
  for (const uint64_t start_ns = ptx::wall_clock_ns(); queue.turn(ticket) != Queue::free_turn(ticket) + 1;) {
    if (ptx::load_acquire(network.is_stopping) && ticket >= ptx::load_relaxed(&queue.tickets)) return false;
    if (ptx::wall_clock_ns() - start_ns > kMostIdleNs) return false;
  }
  return true;
}

template <typename Word>
__device__ void copy(const Chunk& chunk) {
  constexpr int kLoadsInFlight = 8;
  const uint32_t words = chunk.bytes / sizeof(Word);
  for (uint32_t first = lane_index(); first < words; first += kLoadsInFlight * kWarpSize) {
    Word held[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i)
      if (first + i * kWarpSize < words)
        held[i] = reinterpret_cast<const Word*>(chunk.source)[first + i * kWarpSize];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i)
      if (first + i * kWarpSize < words)
        reinterpret_cast<Word*>(chunk.target)[first + i * kWarpSize] = held[i];
  }
}

__device__ void carry(Queue& queue, uint64_t ticket) {
  const Chunk& posted = queue.chunk(ticket);
  const Chunk chunk{0, posted.target, posted.source, posted.bytes};
  sleep_until(posted.copy_at_ns);
  const uint64_t low_bits =
      reinterpret_cast<uint64_t>(chunk.target) | reinterpret_cast<uint64_t>(chunk.source) | chunk.bytes;
  low_bits % sizeof(uint4) ? copy<char>(chunk) : copy<uint4>(chunk);
  for (uint32_t back = 1 + lane_index(); posted.word && back <= posted.earlier_chunks; back += kWarpSize)
    while (!queue.is_done(ticket - back)) __nanosleep(50);
  __syncwarp();
  if (lane_index() != 0) return;
  ptx::fence_system();
  if (posted.word) {
    sleep_until(posted.signal_at_ns);
    posted.adds ? ptx::add_between_blocks(posted.word, posted.value)
                : ptx::store_relaxed(posted.word, posted.value);
    ptx::fence_system();
  }
  ptx::store_relaxed(&queue.chunk(ticket).turn, Queue::free_turn(ticket + kChunks));
}

extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) simulated_nics(const Network network) {
  Queue& queue = network.queue(blockIdx.x);
  for (uint64_t round = queue.rounds[warp_index()];; ++round) {
    const uint64_t ticket = round * kWorkers + warp_index();
    if (!__any_sync(kAllLanes, lane_index() == 0 && is_posted(network, queue, ticket))) {
      __syncwarp();
      if (lane_index() == 0) queue.rounds[warp_index()] = round;
      return;
    }
    __syncwarp();
    carry(queue, ticket);
  }
}

}  // namespace ll_ep::simulated
