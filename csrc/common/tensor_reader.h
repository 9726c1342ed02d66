// Reads torch's tensors through DLPack's C exchange API, so that no torch version is built in.
#pragma once

#include <algorithm>

#include "common/binding.h"

namespace ll_ep {

// As DLPack's DLTensor.
struct TensorView {
  char* data;
  int32_t device_type, device;
  int32_t dimensions;
  uint32_t type;  // Its code, bits and lanes.
  const int64_t *sizes, *strides;
  uint64_t byte_offset;

  Address address() const { return reinterpret_cast<Address>(data) + byte_offset; }

  bool is_contiguous() const {
    int64_t step = 1;
    for (int i = dimensions - 1; i >= 0; step *= sizes[i--])
      if (sizes[i] > 1 && strides[i] != step) return false;
    return true;
  }
};

class TensorReader {
 public:
  explicit TensorReader(const py::type& tensor_type)
      : tensor_type_(tensor_type),
        table_(tensor_type.attr("__dlpack_c_exchange_api__").cast<py::capsule>().get_pointer<Table>()) {
    while (table_ && table_->major_version != kMajorVersion) table_ = table_->older;
    if (!table_) throw std::runtime_error("this torch does not offer version 1 of DLPack: upgrade ll_ep");
  }

  // False for all but a plain tensor. A subclass may not mean what its memory holds.
  bool read(py::handle tensor, TensorView& view) const {
    if (!py::type::handle_of(tensor).is(tensor_type_)) return false;
    if (table_->view(tensor.ptr(), &view) == 0) return true;
    PyErr_Clear();
    return false;
  }

  TensorView view_of(py::handle tensor) const {
    TensorView view;
    if (table_->view(tensor.ptr(), &view) != 0) throw py::error_already_set();
    return view;
  }

  Address address_of(py::handle tensor) const { return tensor.is_none() ? 0 : view_of(tensor).address(); }

  Address current_stream(int32_t device_type, int32_t device) const {
    void* stream = nullptr;
    if (table_->current_stream(device_type, device, &stream) != 0) throw py::error_already_set();
    return reinterpret_cast<Address>(stream);
  }

 private:
  static constexpr uint32_t kMajorVersion = 1;

  // As DLPackExchangeAPI.
  struct Table {
    uint32_t major_version, minor_version;
    const Table* older;
    void* unused[3];
    int (*view)(void* tensor, TensorView* out);
    int (*current_stream)(int32_t device_type, int32_t device, void** out);
  };

  py::type tensor_type_;
  const Table* table_;
};

}  // namespace ll_ep
