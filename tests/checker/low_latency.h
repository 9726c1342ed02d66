// The low-latency protocol as a Model: what may happen next, among kernels and links.
#pragma once

#include "kernels.h"

namespace checker {

class LowLatency {
 public:
  using State = checker::State;

  LowLatency(const std::string& program, const std::string& nodes, const std::string& fault)
      : scenario_{"", nodes, fault} {
    for (const char letter : program) {
      const bool gated = scenario_.has_remote_peers() && (letter == 'D' || letter == 'C');
      scenario_.program += !gated ? std::string(1, letter) : letter == 'D' ? "GSD" : "HTC";
    }
  }

  size_t used_bytes() const {
    return scenario_.has_remote_peers() ? offsetof(State, network.mailboxes[2]) : offsetof(State, network);
  }

  std::vector<State> successors(const State& state) const {
    std::vector<State> found;
    found.reserve(scenario_.ranks() * kBlocks + state.world.in_flight + state.network.in_flight);
    bool finished = true;
    for (int rank = 0; rank < scenario_.ranks(); ++rank) {
      finished &= state.ranks[rank].kernel == scenario_.program.size();
      for (int block = 0; block < kBlocks; ++block) {
        Kernel kernel(scenario_, found.emplace_back(state), rank, block);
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

 private:
  static void note_landing(State& state, Place place) {
    if (place.cell < kFirstPayload) return;
    if (state.unread[place.key()]) throw Violation("an unread payload was overwritten");
    state.unread[place.key()] = true;
  }

  Scenario scenario_;
};

}  // namespace checker
