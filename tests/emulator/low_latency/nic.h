// A network that is as weak as NVSHMEM's contract allows. A put reads its source late, lands later still, and
// then changes its signal. Nothing else keeps its order, not even two signals to one word.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace nic {

struct Traffic {
  uint64_t bytes, puts, signals;
};

struct Signal {
  uint64_t* word;
  uint64_t value;
  bool adds;
};

// Drops all messages. `heaps` has each rank's start of the symmetric heap. One step in 8 takes up to
// `most_delay` turns of a warp, and the rest a hundredth of that.
void reset(const std::vector<uintptr_t>& heaps, int most_delay);

// A group of `threads` puts together. Addresses are the caller's own.
void put(int threads, int peer, void* target, const void* source, size_t bytes, Signal signal, bool blocks);
void send(int peer, Signal signal);

// Takes every step that is due, or with `hurries` the next one. Returns whether any is left.
bool advance(bool hurries);

Traffic traffic_from(int rank);

}  // namespace nic
