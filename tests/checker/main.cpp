// Explores a program's interleavings: all of them for 2 ranks, and seeded random ones for 3.
//
//     checker low-latency|rings PROGRAM NODES [FAULT]
#include <cstdio>

#include "explore.h"
#include "low_latency.h"
#include "rings.h"

template <typename Model>
size_t explore(const std::string& program, const std::string& nodes, const std::string& fault) {
  const Model model(program, nodes, fault);
  return nodes.size() == 2 ? checker::explore_all(model) : checker::explore_at_random(model);
}

int main(int count, char** arguments) {
  const auto run =
      arguments[1] == std::string("rings") ? explore<rings::Model> : explore<checker::LowLatency>;
  try {
    std::printf("safe in %zu states\n", run(arguments[2], arguments[3], count > 4 ? arguments[4] : ""));
  } catch (const checker::Violation& violation) {
    std::puts(violation.what());
    return 1;
  }
}
