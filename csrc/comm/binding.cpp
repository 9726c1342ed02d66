// What both modes' kernels stand on, for Python. ll_ep/native/_comm.pyi has the signatures.
#include "comm/graph_references.h"
#include "comm/interrupt_handler.h"
#include "comm/probe.h"
#include "comm/region_binding.h"

namespace ll_ep {

PYBIND11_MODULE(_comm, module) {
  bind_regions(module);
  module.def("install_interrupt_handler", InterruptHandler::install);
  module.def("store_word_at_each", store_word_at_each, WithoutGil());
  py::class_<GraphReferences>(module, "GraphReferences", py::module_local())
      .def(py::init<int>())
      .def("join_capture", &GraphReferences::join_capture)
      .def("count", &GraphReferences::count);
}

}  // namespace ll_ep
