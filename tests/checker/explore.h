// Walks a protocol's interleavings. A Model gives the successors() of a State, and how many of a State's
// bytes are in use. A zeroed State is the start.
#pragma once

#include <random>
#include <string_view>
#include <unordered_set>
#include <vector>

namespace checker {

constexpr int kRandomWalks = 2000;

// States are remembered by a 64-bit hash. Among a million, two collide once in 40 million runs.
template <typename Model>
size_t explore_all(const Model& model) {
  std::unordered_set<size_t> seen;
  std::vector<typename Model::State> frontier(1);
  while (!frontier.empty()) {
    const auto state = frontier.back();
    frontier.pop_back();
    for (const auto& next : model.successors(state)) {
      const std::string_view bytes(reinterpret_cast<const char*>(&next), model.used_bytes());
      if (seen.insert(std::hash<std::string_view>()(bytes)).second) frontier.push_back(next);
    }
  }
  return seen.size();
}

template <typename Model>
size_t explore_at_random(const Model& model) {
  std::mt19937 random(0);
  size_t steps = 0;
  for (int walk = 0; walk < kRandomWalks; ++walk) {
    // Most walks favour one end of the list, so that a rank or the link falls far behind.
    const int bias = walk % 3;
    for (auto next = model.successors({}); !next.empty(); ++steps) {
      const size_t favoured = bias == 1 ? 0 : next.size() - 1;
      next = model.successors(next[bias && random() % 4 ? favoured : random() % next.size()]);
    }
  }
  return steps;
}

}  // namespace checker
