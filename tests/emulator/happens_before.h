// Finds data races by the PTX memory model's causality order, with vector clocks.
//
// Two accesses race if they overlap, one writes, one is weak, and no chain of these joins them: program
// order, a barrier, the end of a kernel, or a release fence and a strong write that an acquire reads, with
// scopes that include both threads. A load always gives the latest value: tests/checker tries stale ones.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace happens_before {

enum class Scope { kNone, kGpu, kSystem };

// For each thread, the time of its last access that is ordered before the holder. Null knows of none.
using Times = std::vector<uint32_t>;
using Clock = std::shared_ptr<const Times>;

// Forgets all memory, and makes room for this many threads. With no ranks, nothing is tracked.
void reset(int ranks, int blocks, int threads_per_block);

// Zeroed memory in which races count, from byte `first_checked` on.
char* allocate(const std::string& name, size_t bytes, size_t alignment, size_t first_checked = 0);

// The first race, or nothing.
const std::string& race();

// These act for the thread that is running. The compiler reports the weak accesses.
void strong_read(const void* address, size_t bytes, Scope acquires);
void strong_write(const void* address, size_t bytes);
void release_fence(Scope scope);
// Unlike a fence, it does nothing for later writes.
void releasing_write(const void* address, size_t bytes, Scope scope);

// For the copy engine and the NIC, whose accesses count as those of the thread that starts them.
void weak_access(const void* address, size_t bytes, bool writes);
// The result is to be called as the write lands.
std::function<void()> start_strong_write(const void* address, size_t bytes);

void end_kernel(int rank);

// A NIC's work on one message, as a thread of its own.
class Agent {
 public:
  Agent();

  // These three order it against the thread that is running.
  void follow_what_is_fenced();
  void follow_earlier_barriers();
  void precede_the_running_thread() const;

  // Meanwhile it counts as the thread that is running.
  void act(const std::function<void()>& step);

 private:
  int index_;
  Clock clock_;
};

}  // namespace happens_before
