// Explores a program's interleavings: all of them for 2 ranks, and seeded random ones for 3.
//
//     checker PROGRAM RANKS [FAULT]
#include <cstdio>
#include <random>
#include <string_view>
#include <unordered_set>

#include "kernels.h"

using namespace checker;

constexpr int kRandomWalks = 2000;

std::vector<State> successors(const Scenario& scenario, const State& state) {
  std::vector<State> found;
  bool finished = true;
  for (int rank = 0; rank < scenario.ranks; ++rank) {
    finished &= state.ranks[rank].kernel == scenario.program.size();
    for (int block = 0; block < kBlocks; ++block)
      if (State next = state; Kernel(scenario, next, rank, block).step()) found.push_back(next);
  }
  for (int index = 0; index < state.world.in_flight; ++index) {
    if (!state.world.can_land(index)) continue;
    State& next = found.emplace_back(state);
    if (const Place place = state.world.stores[index].place; place.cell >= kFirstPayload) {
      if (next.unread[place.key()]) throw Violation("an unread payload was overwritten");
      next.unread[place.key()] = true;
    }
    next.world.land(index);
  }
  if (found.empty() && !finished) throw Violation("deadlock");
  return found;
}

// States are remembered by a 64-bit hash. Among a million, two collide once in 40 million runs.
size_t explore_all(const Scenario& scenario) {
  std::unordered_set<size_t> seen;
  std::vector<State> frontier(1);
  while (!frontier.empty()) {
    const State state = frontier.back();
    frontier.pop_back();
    for (const State& next : successors(scenario, state)) {
      const std::string_view bytes(reinterpret_cast<const char*>(&next), sizeof(next));
      if (seen.insert(std::hash<std::string_view>()(bytes)).second) frontier.push_back(next);
    }
  }
  return seen.size();
}

size_t explore_at_random(const Scenario& scenario) {
  std::mt19937 random(0);
  size_t steps = 0;
  for (int walk = 0; walk < kRandomWalks; ++walk) {
    // Most walks favour one end of the list, so that a rank or the link falls far behind.
    const int bias = walk % 3;
    for (auto next = successors(scenario, State{}); !next.empty(); ++steps) {
      const size_t favoured = bias == 1 ? 0 : next.size() - 1;
      next = successors(scenario, next[bias && random() % 4 ? favoured : random() % next.size()]);
    }
  }
  return steps;
}

int main(int count, char** arguments) {
  const Scenario scenario{arguments[1], std::stoi(arguments[2]), count > 3 ? arguments[3] : ""};
  try {
    std::printf("safe in %zu states\n",
                scenario.ranks == 2 ? explore_all(scenario) : explore_at_random(scenario));
  } catch (const Violation& violation) {
    std::puts(violation.what());
    return 1;
  }
}
