#include "streams.h"

#include <deque>
#include <map>
#include <stdexcept>

#include "happens_before.h"
#include "nic.h"

namespace streams {
namespace {

constexpr int kMostBlocks = 6, kMostThreads = 1024;

struct Launch {
  int blocks, roles, threads;
  size_t dynamic_shared_bytes;
  std::function<void()> kernel;
};

struct Stream {
  std::deque<Launch> launches;  // The first is running, if there are warps.
  std::vector<std::unique_ptr<gpu::Warp>> warps;
  std::map<std::pair<int, std::string>, void*> shared_variables;
  std::vector<std::vector<uint4>> unchecked_memory;
  int slowness;
  int turns_left = -1;
};

std::vector<Stream> streams;
bool checks_memory;

void start_kernel(int rank) {
  Stream& stream = streams[rank];
  const Launch& launch = stream.launches.front();
  for (int index = 0; index < launch.blocks; ++index) {
    const auto block = std::make_shared<gpu::Block>(
        gpu::Block{rank, index, launch.blocks, launch.threads, [&](char*) { launch.kernel(); }});
    block->roles = launch.roles;
    const int slowness = gpu::random() % 2 ? 1 : 4;
    for (int warp = 0; warp < launch.threads / gpu::kLanes; ++warp)
      stream.warps.emplace_back(new gpu::Warp{block, warp, slowness});
  }
}

void run_a_warp(int rank) {
  Stream& stream = streams[rank];
  if (stream.warps.empty()) start_kernel(rank);
  const auto chosen = stream.warps.begin() + gpu::random() % stream.warps.size();
  if (gpu::random() % (*chosen)->slowness) return;
  ++gpu::clock_ns, --stream.turns_left;
  gpu::run_turn(**chosen);
  if ((*chosen)->live_lanes) return;
  stream.warps.erase(chosen);
  if (!stream.warps.empty()) return;
  happens_before::end_kernel(rank);
  stream.launches.pop_front();
  stream.shared_variables.clear(), stream.unchecked_memory.clear();
}

bool has_work(const Stream& stream) { return !stream.launches.empty() && stream.turns_left; }

}  // namespace

void reset(int ranks, bool finds_races) {
  happens_before::reset(finds_races ? ranks : 0, kMostBlocks, kMostThreads);
  streams = std::vector<Stream>(ranks);
  checks_memory = finds_races;
  nic::reset({}, 0);
  gpu::clock_ns = 0;
}

void enqueue(int rank, int blocks, int roles, int threads, size_t dynamic_shared_bytes,
             std::function<void()> kernel) {
  if (blocks * roles > kMostBlocks) throw std::length_error("the emulator has no room for that many blocks");
  streams.at(rank).launches.push_back(
      {blocks * roles, roles, threads, dynamic_shared_bytes, std::move(kernel)});
}

void stop_after(int rank, int turns) { streams.at(rank).turns_left = turns; }

int queued_kernels(int rank) { return streams.at(rank).launches.size(); }

void run(unsigned seed) {
  // Long enough for one rank to get a kernel ahead of another.
  constexpr int kStepsAtOnePace = 4000;
  gpu::random.seed(seed);
  for (int step = 0; happens_before::race().empty(); ++step) {
    const bool is_idle = std::none_of(streams.begin(), streams.end(), has_work);
    if (!nic::advance(is_idle) && is_idle) return;
    if (step % kStepsAtOnePace == 0)
      for (Stream& stream : streams) stream.slowness = gpu::random() % 3 ? 1 : 10;
    const int rank = gpu::random() % streams.size();
    if (has_work(streams[rank]) && gpu::random() % streams[rank].slowness == 0) run_a_warp(rank);
  }
}

void* shared_variable(const char* name, size_t bytes) {
  Stream& stream = streams[gpu::warp->block->rank];
  void*& variable = stream.shared_variables[{gpu::warp->block->index, name}];
  if (variable) return variable;
  if (!bytes) bytes = stream.launches.front().dynamic_shared_bytes;
  // Checked memory is never used again, so a long run would use it up.
  if (!checks_memory)
    return variable = stream.unchecked_memory.emplace_back(bytes / sizeof(uint4) + 1).data();
  return variable =
             happens_before::allocate(std::string("the shared variable ") + name, bytes, sizeof(uint4));
}

}  // namespace streams
