#pragma once

#include <stdexcept>

namespace checker {

struct Violation : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace checker
