// Python's view of the kernels: raw addresses and a stream handle, so that no torch version is built in.
// Python checks those. ll_ep/native/_kernels.pyi has the signatures.
#pragma once

#include "internode_ll/usual_calls.h"

namespace ll_ep::internode_ll {

inline void bind_classes(py::module_& module) {
  module.attr("HANDLE_HEAD_BYTES") = HandleLayout::kHeadBytes;
  module.attr("MOST_PUT_SHARED_BYTES") = kMaxExperts / 2 * kTallyBytesPerExpert;  // For a peer's experts.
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
      .def("has_flags", &Plan::has_flags)
      .def("has_bundles", &Plan::has_bundles)
      .def("rows_in_place", &Plan::rows_in_place)
      .def("dispatch", &Plan::dispatch, WithoutGil())
      .def("dispatch_tokens", &Plan::dispatch_tokens, WithoutGil())
      .def("dispatch_compact", &Plan::dispatch_compact, WithoutGil())
      .def("combine", &Plan::combine, WithoutGil());
  LightType<Routing>(module, "ll_ep.native._kernels.Routing")
      .property("memory", &Routing::memory)
      .property("stream", &Routing::stream)
      .property("tokens", &Routing::tokens)
      .property("has_flags", &Routing::has_flags)
      .flag("has_combined", &Routing::has_combined)
      .flag("is_received", &Routing::is_received)
      .method<&Routing::sources>("sources")
      .method<&Routing::ranges>("ranges");
  module.def("new_routing", LightType<Routing>::make<py::object, py::object, Address, int, bool>);
  py::class_<UsualContext, std::shared_ptr<UsualContext>>(module, "UsualContext", py::module_local())
      .def(py::init<py::object, py::object, std::vector<Address>, py::object, py::object, py::object>())
      .def_readwrite("stream", &UsualContext::stream)
      .def_readwrite("is_retired", &UsualContext::is_retired);
  LightType<UsualHook>(module, "ll_ep.native._kernels.UsualHook")
      .property("is_pending", &UsualHook::is_pending)
      .property("capture", [](const UsualHook&) { return 0; })
      .property("slot", &UsualHook::slot)
      .method<&UsualHook::operator()>("__call__")
      .method<&UsualHook::receive>("receive")
      .method<&UsualHook::abandon>("abandon");
  LightType<UsualDispatch>(module, "ll_ep.native._kernels.UsualDispatch")
      .method<&UsualDispatch::send, 6>("send");
  module.def("new_usual_dispatch", LightType<UsualDispatch>::make<py::object, py::tuple>);
  LightType<UsualCombine>(module, "ll_ep.native._kernels.UsualCombine")
      .method<&UsualCombine::send, 8>("send");
  module.def("new_usual_combine", LightType<UsualCombine>::make<py::object, py::tuple>);
}

}  // namespace ll_ep::internode_ll
