// What every binding takes from Python: raw addresses, and the fields of layouts.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace ll_ep {

namespace py = pybind11;

using Address = uintptr_t;

// A launch blocks while CUDA's queue is full, which lasts as long as a peer is late.
using WithoutGil = py::call_guard<py::gil_scoped_release>;

template <typename T = char>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

// For what Python's C API returns.
inline py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

template <typename T = int>
T field(const py::handle& object, const char* name) {
  if constexpr (std::is_enum_v<T>) {
    return T{object.attr(name).cast<std::underlying_type_t<T>>()};
  } else {
    return object.attr(name).cast<T>();
  }
}

// Python's layouts only reserve room for the kernels' structs, since a size hint must not need the kernels.
inline void require_room(const std::string& what, int64_t needed_bytes, int64_t reserved_bytes) {
  if (needed_bytes > reserved_bytes)
    throw std::logic_error("the layout reserves " + std::to_string(reserved_bytes) + " bytes for " + what +
                           ", but the kernels need " + std::to_string(needed_bytes) + ": build ll_ep again");
}

}  // namespace ll_ep
