// Python types for the objects that every eager call makes or calls.
#pragma once

#include <pybind11/pybind11.h>
#include <structmember.h>

#include <functional>
#include <optional>
#include <utility>

#include "common/binding.h"

namespace ll_ep {

// An object holds its T in place, and its methods convert no arguments. That saves host time over pybind11,
// which allocates each T apart, enters it in a table, and gathers each call's arguments in vectors.
template <typename T>
class LightType {
 public:
  LightType(py::module_& module, const char* full_name) {
    PyMemberDef members[] = {
        {"__weaklistoffset__", T_PYSSIZET, offsetof(Object, weak_references), READONLY, nullptr}, {}};
    PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(destroy)}, {Py_tp_members, members}, {}};
    PyType_Spec spec{full_name, sizeof(Object), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                     slots};
    type_ = reinterpret_cast<PyTypeObject*>(owned(PyType_FromSpec(&spec)).release().ptr());
    module.attr(type().attr("__name__")) = type();
  }

  template <typename... Arguments>
  static py::object make(Arguments&&... arguments) {
    py::object object = owned(PyType_GenericAlloc(type_, 0));
    (new (&value_in(object.ptr())) std::optional<T>)->emplace(std::forward<Arguments>(arguments)...);
    return object;
  }

  static T& of(py::handle object) {
    if (!Py_IS_TYPE(object.ptr(), type_)) throw py::type_error(std::string("expected a ") + type_->tp_name);
    return *value_in(object.ptr());
  }

  template <typename Member>
  LightType& property(const char* name, Member member, py::object setter = py::none()) {
    const py::cpp_function getter([=](py::handle self) { return std::invoke(member, of(self)); });
    type().attr(name) = py::handle(reinterpret_cast<PyObject*>(&PyProperty_Type))(getter, setter);
    return *this;
  }

  LightType& flag(const char* name, bool T::* member) {
    return property(name, member, py::cpp_function([=](py::handle self, bool on) { of(self).*member = on; }));
  }

  // `kMethod` takes `kArguments` handles.
  template <auto kMethod, size_t kArguments = 0>
  LightType& method(const char* name) {
    static PyMethodDef method{name, reinterpret_cast<PyCFunction>(call<kMethod, kArguments>), METH_FASTCALL,
                              nullptr};
    type().attr(name) = owned(PyDescr_NewMethod(type_, &method));
    return *this;
  }

 private:
  struct Object {
    PyObject head;
    PyObject* weak_references;
    alignas(T) char value[sizeof(std::optional<T>)];  // Empty if T's constructor has thrown.
  };
  static_assert(alignof(T) <= 16, "Python aligns objects no further");

  static py::handle type() { return reinterpret_cast<PyObject*>(type_); }
  static std::optional<T>& value_in(PyObject* object) {
    return *reinterpret_cast<std::optional<T>*>(reinterpret_cast<Object*>(object)->value);
  }

  template <auto kMethod, size_t... kPlaces>
  static py::object apply(T& value, [[maybe_unused]] PyObject* const* arguments,
                          std::index_sequence<kPlaces...>) {
    if constexpr (std::is_void_v<decltype((value.*kMethod)(arguments[kPlaces]...))>) {
      return (value.*kMethod)(arguments[kPlaces]...), py::none();
    } else {
      return (value.*kMethod)(arguments[kPlaces]...);
    }
  }

  template <auto kMethod, size_t kArguments>
  static PyObject* call(PyObject* object, PyObject* const* arguments, Py_ssize_t count) {
    if (count != kArguments)
      return PyErr_Format(PyExc_TypeError, "this call takes %zu arguments", kArguments);
    try {
      return apply<kMethod>(*value_in(object), arguments, std::make_index_sequence<kArguments>())
          .release()
          .ptr();
    } catch (py::error_already_set& error) {
      return error.restore(), nullptr;
    } catch (const py::builtin_exception& error) {
      return error.set_error(), nullptr;
    } catch (const std::exception& error) {
      return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
    }
  }

  static void destroy(PyObject* object) {
    PyObject_ClearWeakRefs(object);
    value_in(object).reset();
    PyObject_Free(object);
    Py_DECREF(type_);
  }

  static inline PyTypeObject* type_ = nullptr;
};

}  // namespace ll_ep
