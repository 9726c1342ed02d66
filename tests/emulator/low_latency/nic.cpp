#include "nic.h"

#include <map>

#include "gpu.h"
#include "happens_before.h"

namespace nic {
namespace {

using happens_before::Agent;

struct Message {
  Agent agent;
  std::string bytes;
  bool is_read = false;
};

std::vector<uintptr_t> heaps;
std::vector<Traffic> traffic;
int most_delay;
std::multimap<uint64_t, std::function<void()>> steps;
// By the group that is putting it: its block, its size and its index.
std::map<std::tuple<const gpu::Block*, int, int>, std::shared_ptr<Message>> being_posted;

int own_rank() { return gpu::warp->block->rank; }

template <typename T>
T* on(int peer, T* ours) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(ours) - heaps.at(own_rank()) + heaps.at(peer));
}

void later(const std::shared_ptr<Message>& message, std::function<void()> step) {
  const int delay = gpu::random() % (1 + most_delay / (gpu::random() % 8 ? 100 : 1));
  steps.emplace(gpu::clock_ns + delay, [=] { message->agent.act(step); });
}

void signal_later(const std::shared_ptr<Message>& message, Signal signal) {
  later(message, [=] {
    // A sum stands for all that went into it.
    if (signal.adds)
      happens_before::strong_read(signal.word, sizeof(uint64_t), happens_before::Scope::kSystem);
    happens_before::releasing_write(signal.word, sizeof(uint64_t), happens_before::Scope::kSystem);
    *signal.word = signal.value + (signal.adds ? *signal.word : 0);
  });
}

void meet(int threads) {
  if (threads == gpu::kLanes) __syncwarp();
  if (threads > gpu::kLanes) __syncthreads();
}

}  // namespace

void reset(const std::vector<uintptr_t>& starts, int delay) {
  heaps = starts, most_delay = delay;
  traffic.assign(heaps.size(), {});
  steps.clear(), being_posted.clear();
}

void put(int threads, int peer, void* target, const void* source, size_t bytes, Signal signal, bool blocks) {
  const std::tuple group{gpu::warp->block.get(), threads, threadIdx.x / threads};
  std::shared_ptr<Message>& posted = being_posted[group];
  if (!posted) posted = std::make_shared<Message>();
  const std::shared_ptr<Message> message = posted;
  message->agent.follow_what_is_fenced();
  meet(threads);
  if (threadIdx.x % threads == 0) {
    being_posted.erase(group);
    traffic.at(own_rank()).bytes += bytes, ++traffic[own_rank()].puts;
    char* const place = on(peer, static_cast<char*>(target));
    signal.word = on(peer, signal.word);
    later(message, [=] {
      happens_before::weak_access(source, bytes, false);
      message->bytes.assign(static_cast<const char*>(source), bytes), message->is_read = true;
      later(message, [=] {
        happens_before::weak_access(place, bytes, true);
        message->bytes.copy(place, bytes);
        signal_later(message, signal);
      });
    });
    while (blocks && !message->is_read) gpu::yield();
    if (blocks) message->agent.precede_the_running_thread();
  }
  meet(threads);
}

void send(int peer, Signal signal) {
  const auto message = std::make_shared<Message>();
  message->agent.follow_earlier_barriers();
  ++traffic.at(own_rank()).signals;
  signal.word = on(peer, signal.word);
  signal_later(message, signal);
}

bool advance(bool hurries) {
  for (; !steps.empty() && (hurries || steps.begin()->first <= gpu::clock_ns); hurries = false)
    steps.extract(steps.begin()).mapped()();
  return !steps.empty();
}

Traffic traffic_from(int rank) { return traffic.at(rank); }

}  // namespace nic
