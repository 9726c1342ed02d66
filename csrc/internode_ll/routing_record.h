// What a dispatch leaves on the host for its combine.
#pragma once

#include <memory>

#include "common/light_type.h"

namespace ll_ep::internode_ll {

// The memory of a handle that has ended, which the next dispatch on its stream can have without allocating.
struct SpareMemory {
  py::object tensor;
  Address stream = 0;
};

class Routing {
 public:
  // `views` makes DeepEP's two tensors of the memory.
  Routing(py::object views, py::object memory, Address stream, int tokens, bool has_flags,
          std::shared_ptr<SpareMemory> spare = nullptr) noexcept
      : stream(stream),
        tokens(tokens),
        has_flags(has_flags),
        views_(std::move(views)),
        memory_(std::move(memory)),
        spare_(std::move(spare)) {}
  Routing(const Routing&) = delete;

  ~Routing() {
    if (spare_) *spare_ = {std::move(memory_), stream};
  }

  py::handle peek_memory() const { return memory_; }

  // Python may keep it, or use it on another stream.
  py::object memory() { return spare_ = nullptr, memory_; }
  py::object sources() { return views_.attr("sources")(memory()); }
  py::object ranges() { return views_.attr("ranges")(memory()); }

  const Address stream;
  const int tokens;
  const bool has_flags;
  bool has_combined = false;  // The first combine keeps its epoch in the memory.
  bool is_received = false;   // For a usual dispatch, this object is also the receipt.

 private:
  py::object views_, memory_;
  std::shared_ptr<SpareMemory> spare_;
};

}  // namespace ll_ep::internode_ll
