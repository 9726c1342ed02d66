// Explores a program's interleavings: all of them for 2 ranks, and seeded random ones for 3.
//
//     checker PROGRAM NODES [FAULT]
#include <cstdio>
#include <random>
#include <string_view>
#include <unordered_set>

#include "kernels.h"

using namespace checker;

constexpr int kRandomWalks = 2000;

void note_landing(State& state, Place place) {
  if (place.cell < kFirstPayload) return;
  if (state.unread[place.key()]) throw Violation("an unread payload was overwritten");
  state.unread[place.key()] = true;
}

std::vector<State> successors(const Scenario& scenario, const State& state) {
  std::vector<State> found;
  found.reserve(scenario.ranks() * kBlocks + state.world.in_flight + state.network.in_flight);
  bool finished = true;
  for (int rank = 0; rank < scenario.ranks(); ++rank) {
    finished &= state.ranks[rank].kernel == scenario.program.size();
    for (int block = 0; block < kBlocks; ++block) {
      Kernel kernel(scenario, found.emplace_back(state), rank, block);
      if (!kernel.step()) {
        found.pop_back();
      } else if (kernel.is_private()) {
        return {found.back()};
      }
    }
  }
  for (int index = 0; index < state.world.in_flight; ++index) {
    if (!state.world.can_land(index)) continue;
    State& next = found.emplace_back(state);
    note_landing(next, state.world.stores[index].place);
    next.world.land(index);
  }
  for (int index = 0; index < state.network.in_flight; ++index) {
    State& next = found.emplace_back(state);
    note_landing(next, state.network.messages[index].place);
    next.network.land(index, next.world);
  }
  if (found.empty() && !finished) throw Violation("deadlock");
  return found;
}

// States are remembered by a 64-bit hash. Among a million, two collide once in 40 million runs.
size_t explore_all(const Scenario& scenario) {
  std::unordered_set<size_t> seen;
  std::vector<State> frontier(1);
  const size_t used =
      scenario.has_far_peers() ? offsetof(State, network.mailboxes[2]) : offsetof(State, network);
  while (!frontier.empty()) {
    const State state = frontier.back();
    frontier.pop_back();
    for (const State& next : successors(scenario, state)) {
      const std::string_view bytes(reinterpret_cast<const char*>(&next), used);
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
  Scenario scenario{"", arguments[2], count > 3 ? arguments[3] : ""};
  for (const char letter : std::string(arguments[1])) {
    const bool gated = scenario.has_far_peers() && (letter == 'D' || letter == 'C');
    scenario.program += !gated ? std::string(1, letter) : letter == 'D' ? "GDS" : "HTC";
  }
  try {
    std::printf("safe in %zu states\n",
                scenario.ranks() == 2 ? explore_all(scenario) : explore_at_random(scenario));
  } catch (const Violation& violation) {
    std::puts(violation.what());
    return 1;
  }
}
