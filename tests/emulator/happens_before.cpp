#include "happens_before.h"

#include <map>
#include <stdexcept>
#include <unordered_map>
#include <utility>

#include "gpu.h"

namespace happens_before {
namespace {

constexpr size_t kArenaBytes = 16 << 20, kWordBytes = 4;

// Agents take these threads in turn. Two that share one count as ordered, so there are many.
constexpr int kAgents = 256, kNoRank = -1;

// What a strong write hands to the acquire that reads it.
struct Release {
  int rank;
  Clock to_gpu, to_system;
};

struct Thread {
  Clock clock;
  Release release;
  Clock last_acquired;  // A poll reads the same one again and again.
};

struct Access {
  int thread;
  uint32_t time;
  bool is_strong;
  uint32_t earlier;  // The next in its list, or 0.
};

// The accesses to a byte since its last weak write, which was checked against all before it.
struct History {
  uint32_t writes, reads;
  bool is_checked;
};

alignas(1 << 16) char arena[kArenaBytes];
History histories[kArenaBytes];
size_t used;
int block_threads, rank_threads;
std::map<size_t, std::string, std::greater<>> names;
std::vector<Access> accesses;
std::vector<Thread> threads;
std::unordered_map<uintptr_t, Release> releases;
uint32_t now;
std::string first_race;

int agents, acting = -1;

int running_rank() { return acting < 0 ? gpu::warp->block->rank : kNoRank; }

int running() {
  if (acting >= 0) return acting;
  return gpu::warp->block->rank * rank_threads + gpu::warp->block->index * block_threads + threadIdx.x;
}

void join(Times& times, const Clock& clock) {
  if (clock)
    std::transform(times.begin(), times.end(), clock->begin(), times.begin(), max<uint32_t, uint32_t>);
}

Clock joined(const Clock& one, const Clock& other) {
  if (!one || !other || one == other) return one ? one : other;
  Times times = *one;
  join(times, other);
  return std::make_shared<const Times>(std::move(times));
}

// All that these threads have done or know of.
Clock clock_of(int first, int count) {
  Times times(threads.size());
  const Times* last = nullptr;
  for (int thread = first; thread < first + count; ++thread) {
    if (const Clock& clock = threads[thread].clock; clock.get() != last)
      join(times, clock), last = clock.get();
    times[thread] = now;
  }
  ++now;
  return std::make_shared<const Times>(std::move(times));
}

std::string name_of(int thread) {
  if (thread >= static_cast<int>(threads.size()) - kAgents) return "a NIC";
  return "thread " + std::to_string(thread % block_threads) + " of block " +
         std::to_string(thread % rank_threads / block_threads) + " on rank " +
         std::to_string(thread / rank_threads);
}

void check(uint32_t list, const Access& access, size_t offset, const char* kind) {
  const Clock& clock = threads[access.thread].clock;
  for (; list && first_race.empty(); list = accesses[list].earlier) {
    const Access& earlier = accesses[list];
    if (earlier.thread == access.thread || (earlier.is_strong && access.is_strong)) continue;
    if (clock && (*clock)[earlier.thread] >= earlier.time) continue;
    const auto& [start, name] = *names.lower_bound(offset);
    first_race = std::string(kind) + " race on byte " + std::to_string(offset - start) + " of " + name +
                 ": " + name_of(earlier.thread) + ", then " + name_of(access.thread);
  }
}

void record(const void* address, size_t bytes, bool writes, bool is_strong) {
  const size_t first = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(arena);
  if (threads.empty() || first >= used || !bytes || !histories[first + bytes - 1].is_checked) return;
  Access access{running(), now, is_strong};
  for (size_t offset = first; offset < first + bytes; ++offset) {
    History& history = histories[offset];
    if (!history.is_checked) continue;
    check(history.writes, access, offset, writes ? "write-write" : "write-read");
    if (writes) check(history.reads, access, offset, "read-write");
    if (writes && !is_strong) history.writes = history.reads = 0;
    uint32_t& list = writes ? history.writes : history.reads;
    access.earlier = list;
    list = accesses.size();
    accesses.push_back(access);
  }
}

void barrier(int first_thread, int count) {
  if (threads.empty()) return;
  const int first = running() - threadIdx.x + first_thread;
  const Clock clock = clock_of(first, count);
  for (int thread = first; thread < first + count; ++thread) threads[thread].clock = clock;
}

}  // namespace

void reset(int ranks, int blocks, int threads_per_block) {
  block_threads = threads_per_block, rank_threads = blocks * block_threads;
  gpu::on_barrier = barrier;
  std::fill_n(arena, used, 0);
  std::fill_n(histories, used, History{});
  used = 0, now = 1, agents = 0;
  names.clear(), releases.clear(), first_race.clear();
  accesses.assign(1, {});
  threads.assign(ranks ? ranks * rank_threads + kAgents : 0, {});
}

char* allocate(const std::string& name, size_t bytes, size_t alignment, size_t first_checked) {
  const size_t start = (used + alignment - 1) / alignment * alignment;
  if (start + bytes > kArenaBytes) throw std::length_error("the emulator has no room for " + name);
  used = start + bytes;
  names[start] = name;
  for (size_t offset = start + first_checked; offset < used; ++offset) histories[offset].is_checked = true;
  return arena + start;
}

const std::string& race() { return first_race; }

void strong_read(const void* address, size_t bytes, Scope acquires) {
  record(address, bytes, false, true);
  if (acquires == Scope::kNone || threads.empty()) return;
  Thread& thread = threads[running()];
  for (size_t word = 0; word < bytes; word += kWordBytes) {
    const Release& release = releases[reinterpret_cast<uintptr_t>(address) + word];
    const bool is_same_gpu = release.rank == running_rank();
    const Clock& clock = is_same_gpu ? release.to_gpu : release.to_system;
    if (!clock || clock == thread.last_acquired || (!is_same_gpu && acquires != Scope::kSystem)) continue;
    thread.clock = joined(clock, thread.clock);
    thread.last_acquired = clock;
  }
}

std::function<void()> start_strong_write(const void* address, size_t bytes) {
  if (threads.empty()) return [] {};
  record(address, bytes, true, true);
  return [address, bytes, release = threads[running()].release] {
    for (size_t word = 0; word < bytes; word += kWordBytes)
      releases[reinterpret_cast<uintptr_t>(address) + word] = release;
  };
}

void strong_write(const void* address, size_t bytes) { start_strong_write(address, bytes)(); }

void weak_access(const void* address, size_t bytes, bool writes) { record(address, bytes, writes, false); }

void release_fence(Scope scope) {
  if (threads.empty()) return;
  Release& release = threads[running()].release;
  release.rank = running_rank();
  release.to_gpu = clock_of(running(), 1);
  if (scope == Scope::kSystem) release.to_system = release.to_gpu;
}

void releasing_write(const void* address, size_t bytes, Scope scope) {
  if (threads.empty()) return;
  const Release fenced = threads[running()].release;
  release_fence(scope);
  strong_write(address, bytes);
  threads[running()].release = fenced;
}

void end_kernel(int rank) {
  if (threads.empty()) return;
  std::fill_n(threads.begin() + rank * rank_threads, rank_threads,
              Thread{clock_of(rank * rank_threads, rank_threads)});
}

Agent::Agent() : index_(threads.size() - 1 - agents++ % kAgents) {}

void Agent::follow_what_is_fenced() {
  if (!threads.empty()) clock_ = joined(clock_, threads[running()].release.to_gpu);
}

void Agent::follow_earlier_barriers() {
  if (!threads.empty()) clock_ = joined(clock_, threads[running()].clock);
}

void Agent::precede_the_running_thread() const {
  if (!threads.empty()) threads[running()].clock = joined(clock_, threads[running()].clock);
}

void Agent::act(const std::function<void()>& step) {
  if (threads.empty()) return step();
  threads[acting = index_] = {clock_};
  step();
  clock_ = clock_of(index_, 1), acting = -1;
}

// The kernels are compiled with -fsanitize=thread, and linked with these in place of the sanitizer.
#define HOOKS(size)                                                              \
  void __tsan_read##size(void* address) { record(address, size, false, false); } \
  void __tsan_write##size(void* address) { record(address, size, true, false); }

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16) void __tsan_read_range(void* address, size_t bytes) {
  record(address, bytes, false, false);
}
void __tsan_write_range(void* address, size_t bytes) { record(address, bytes, true, false); }
void __tsan_vptr_update(void*, void*) {}
void __tsan_init() {}
// The standard library's own, which run on one thread here.
int __tsan_atomic32_fetch_add(int* word, int amount, int) { return std::exchange(*word, *word + amount); }
int64_t __tsan_atomic64_load(const int64_t* word, int) { return *word; }
char __tsan_atomic8_load(const char* word, int) { return *word; }
}

}  // namespace happens_before
