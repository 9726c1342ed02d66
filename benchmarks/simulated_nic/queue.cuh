// What a rank's kernels and its simulated NIC share.
#pragma once

#include "common/ptx.cuh"
#include "common/warp.cuh"

namespace ll_ep::simulated {

constexpr uint32_t kChunkBytes = 8 << 10, kChunks = 4096, kWorkers = kMaxThreads / kWarpSize;

// A part of a message. The last one waits for the others, and then changes the signal's word.
struct Chunk {
  uint64_t turn;  // Even while the place is free, and odd once it is filled.
  char* target;
  const char* source;
  uint32_t bytes;
  uint32_t earlier_chunks;
  uint64_t copy_at_ns, signal_at_ns;
  uint64_t* word;  // Null, except in the last.
  uint64_t value;
  bool adds;
};

// Chunks are numbered by tickets, which the workers take in turn. All zeros is a valid start.
struct Queue {
  uint64_t tickets;
  uint64_t wire_free_at_ns;
  uint64_t rounds[kWorkers];  // How many chunks each has finished.
  Chunk chunks[kChunks];

  __device__ Chunk& chunk(uint64_t ticket) { return chunks[ticket % kChunks]; }
  __device__ static uint64_t free_turn(uint64_t ticket) { return ticket / kChunks * 2; }
  __device__ uint64_t turn(uint64_t ticket) { return ptx::load_acquire(&chunk(ticket).turn); }
  __device__ bool is_done(uint64_t ticket) { return turn(ticket) >= free_turn(ticket + kChunks); }
};

// network.py has the same fields. Each rank's part of the arena has its queue, and then its heap.
struct Network {
  char* arena;
  uint64_t part_bytes;
  const uint64_t* is_stopping;
  uint64_t bytes_per_us, latency_ns, message_ns, most_delay_ns, seed;

  __device__ Queue& queue(int rank) const { return *reinterpret_cast<Queue*>(arena + rank * part_bytes); }
};

static_assert(sizeof(Queue) <= QUEUE_BYTES);

}  // namespace ll_ep::simulated
