// Python's view of the kernels: raw addresses and a stream handle, so that no torch version is built in.
// Python checks those. ll_ep/native/_kernels.pyi has the signatures.
#pragma once

#include "internode_ll/usual_calls.h"

namespace ll_ep::internode_ll {

// As a method of pybind11's, it would take a good part of a launch's time to get here.
inline PyObject* call_hook(PyObject* hook, PyObject* arguments, PyObject* options) {
  if (PyTuple_GET_SIZE(arguments) || (options && PyDict_GET_SIZE(options)))
    return PyErr_Format(PyExc_TypeError, "a hook takes no arguments");
  try {
    py::handle(hook).cast<UsualHook&>()();
    Py_RETURN_NONE;
  } catch (py::error_already_set& error) {
    return error.restore(), nullptr;
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
}

inline void bind_classes(py::module_& module) {
  module.attr("HANDLE_HEAD_BYTES") = HandleLayout::kHeadBytes;
  py::class_<Endpoint>(module, "Endpoint", py::module_local())
      .def(py::init<py::object, uint64_t, py::object, int, int>())
      .def("connect", &Endpoint::connect)
      .def_property_readonly("masks", &Endpoint::masks)
      .def_property_readonly("bytes_sent", &Endpoint::bytes_sent);
  py::class_<HandleLayout>(module, "HandleLayout", py::module_local())
      .def_property_readonly("nbytes", &HandleLayout::bytes)
      .def_property_readonly("ranges_offset", &HandleLayout::ranges_offset)
      .def_property_readonly("sources_offset", &HandleLayout::sources_offset);
  py::class_<SentCall>(module, "SentCall", py::module_local())
      .def("add_biases", &SentCall::add_biases)
      .def("receive", &SentCall::receive, WithoutGil());
  py::class_<Plan>(module, "Plan", py::module_local())
      .def(py::init<const Endpoint&, py::object, py::object, py::object>())
      .def_property_readonly("handles", &Plan::handles)
      .def_property_readonly("remote_rows_bytes", &Plan::remote_rows_bytes)
      .def("has_flags", &Plan::has_flags)
      .def("has_bundles", &Plan::has_bundles)
      .def("rows_in_place", &Plan::rows_in_place)
      .def("dispatch", &Plan::dispatch, WithoutGil())
      .def("dispatch_tokens", &Plan::dispatch_tokens, WithoutGil())
      .def("dispatch_compact", &Plan::dispatch_compact, WithoutGil())
      .def("combine", &Plan::combine, WithoutGil());
  py::class_<Routing>(module, "Routing", py::module_local())
      .def(py::init<py::object, py::object, Address, int, bool>())
      .def_property_readonly("memory", &Routing::memory)
      .def_readonly("stream", &Routing::stream)
      .def_readonly("tokens", &Routing::tokens)
      .def_readonly("has_flags", &Routing::has_flags)
      .def_readwrite("has_combined", &Routing::has_combined)
      .def_readwrite("is_received", &Routing::is_received)
      .def("sources", &Routing::sources)
      .def("ranges", &Routing::ranges);
  py::class_<UsualContext, std::shared_ptr<UsualContext>>(module, "UsualContext", py::module_local())
      .def(py::init<py::object, py::object, std::vector<Address>, py::object, py::object, py::object>())
      .def_readwrite("stream", &UsualContext::stream)
      .def_readwrite("is_retired", &UsualContext::is_retired);
  py::class_<UsualHook>(
      module, "UsualHook", py::module_local(),
      py::custom_type_setup([](PyHeapTypeObject* type) { type->ht_type.tp_call = call_hook; }))
      .def_property_readonly("is_pending", &UsualHook::is_pending)
      .def_property_readonly("capture", [](const UsualHook&) { return 0; })
      .def_property_readonly("slot", &UsualHook::slot)
      .def("receive", &UsualHook::receive)
      .def("abandon", &UsualHook::abandon);
  py::class_<UsualDispatch>(module, "UsualDispatch", py::module_local())
      .def(py::init<py::object, py::tuple>())
      .def("send", &UsualDispatch::send);
  py::class_<UsualCombine>(module, "UsualCombine", py::module_local())
      .def(py::init<py::object, py::tuple>())
      .def("send", &UsualCombine::send);
}

}  // namespace ll_ep::internode_ll
