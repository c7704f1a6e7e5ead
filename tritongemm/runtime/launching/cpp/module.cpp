// The C++ runner's Python interface. building.py builds it, and native.py hands it programs.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "autograd.h"
#include "override.h"
#include "product_operator.h"

namespace py = pybind11;

namespace tritongemm {
namespace {

PyObject* operations;  // A dict of native.py's: the number of each operation.
// The operations that `run_tracked` takes, with what each asks of its operands.
std::unordered_map<int64_t, Signature> signatures;

// Reads a Python `Call`, unless its operation is new or an argument has an unusual type.
std::optional<Call> parse(PyObject* python) {
  enum Field { kOperation, kTensors, kNumbers, kOut, kConfig };
  const auto field = [&](Field index) { return py::handle(PyTuple_GET_ITEM(python, index)); };
  py::object name = py::reinterpret_borrow<py::object>(field(kOperation));
  if (!field(kConfig).is_none()) name = py::make_tuple(name, field(kConfig));
  PyObject* number = PyDict_GetItem(operations, name.ptr());  // It raises nothing.
  if (!number) return std::nullopt;

  Call call{PyLong_AsLongLong(number), {}};
  for (py::handle x : py::reinterpret_borrow<py::tuple>(field(kTensors))) {
    if (!x.is_none() && !THPVariable_CheckExact(x.ptr())) return std::nullopt;
    call.tensors.push_back(x.is_none() ? nullptr : &THPVariable_Unpack(x.ptr()));
  }
  for (py::handle x : py::reinterpret_borrow<py::tuple>(field(kNumbers))) {
    if (!PyFloat_Check(x.ptr())) return std::nullopt;
    call.numbers.push_back(PyFloat_AS_DOUBLE(x.ptr()));
  }
  if (!field(kOut).is_none()) {
    if (!THPVariable_CheckExact(field(kOut).ptr())) return std::nullopt;
    call.out = &THPVariable_Unpack(field(kOut).ptr());
  }
  return call;
}

Results run_public(const Call& call) {
  if (!is_eager() || any(call, has_tangent)) return {};
  if (is_autocasting() || any(call, needs_gradient)) {
    const auto signature = signatures.find(call.operation);
    return signature == signatures.end() ? Results{} : run_tracked(call, signature->second);
  }
  Results results = cache.run(call);
  if (call.out && !results.empty() && !call.out->is_inference())
    call.out->unsafeGetTensorImpl()->bump_version();
  return results;
}

Results run_below_autograd(const Call& call) { return cache.run(call); }

// Returns the list of results, or None for a miss. pybind11 would add half a microsecond.
template <Results (*run)(const Call&)>
PyObject* from_python(PyObject*, PyObject* python_call) {
  HANDLE_TH_ERRORS
  Results results;
  if (const auto call = parse(python_call)) {
    const py::gil_scoped_release unlocked;  // A launch waits while the GPU's queue is full.
    results = run(*call);
  }
  if (results.empty()) Py_RETURN_NONE;
  py::list list(results.size());
  for (size_t i = 0; i < results.size(); ++i)
    PyList_SET_ITEM(list.ptr(), i, THPVariable_Wrap(results[i]));
  return list.release().ptr();
  END_HANDLE_TH_ERRORS
}

template <typename T>
T get(py::handle x, const char* name) {
  return x.attr(name).cast<T>();
}

Place place(py::handle x) { return {get<int>(x, "position"), get<int64_t>(x, "offset")}; }

Launch launch(py::handle x) {
  Launch result{reinterpret_cast<void*>(get<uintptr_t>(x, "function")),
                {.grid = {get<unsigned>(x, "blocks"), 1, 1},
                 .block = {get<unsigned>(x, "threads"), 1, 1},
                 .shared_bytes = get<unsigned>(x, "shared_bytes"),
                 .attributes = &kDependentLaunch,
                 .attribute_count = get<bool>(x, "is_dependent")},
                get<std::vector<uint64_t>>(x, "slots")};
  for (py::handle y : x.attr("pointers"))
    result.pointers.push_back({get<int>(y, "slot"), place(y.attr("place"))});
  for (py::handle y : x.attr("numbers"))
    result.numbers.push_back({get<int>(y, "slot"), get<int>(y, "position")});
  for (py::handle y : x.attr("comparisons")) {
    result.comparisons.push_back(
        {get<int>(y, "slot"), place(y.attr("place")), place(y.attr("other"))});
  }
  for (py::handle y : x.attr("descriptors")) {
    const py::object map = y.attr("tensor_map"), second = y.attr("second_place");
    result.descriptors.push_back(
        {.slot = get<int>(y, "slot"),
         .place = place(y.attr("place")),
         .second_place = second.is_none() ? std::nullopt : std::optional(place(second)),
         .data_type = get<int>(map, "data_type"),
         .swizzle = get<int>(map, "swizzle"),
         .sizes = get<std::vector<uint64_t>>(map, "sizes"),
         .stride_bytes = get<std::vector<uint64_t>>(map, "stride_bytes"),
         .box = get<std::vector<uint32_t>>(map, "box"),
         .clears_bit_85 = get<bool>(map, "clears_bit_85")});
  }
  TORCH_CHECK(result.descriptors.size() <= Launch::kMaxDescriptors);
  return result;
}

void remember(py::handle python_call, int64_t settings, bool allows_tf32, bool is_deterministic,
              py::handle linked, py::handle results, std::vector<bool> is_elementwise) {
  const auto call = parse(python_call.ptr());
  const auto key = call ? key_of(*call, {settings, allows_tf32, is_deterministic}) : std::nullopt;
  if (!key) return;
  Entry entry{.is_elementwise = std::move(is_elementwise), .number_count = call->numbers.size()};
  if (!linked.is_none()) {
    entry.program = Program{get<int64_t>(linked, "workspace_bytes")};
    for (py::handle x : linked.attr("launches")) entry.program->launches.push_back(launch(x));
  }
  for (py::handle x : results) {
    const auto dtype = reinterpret_cast<THPDtype*>(x.attr("dtype").ptr())->scalar_type;
    entry.results.push_back({get<std::vector<int64_t>>(x, "shape"), dtype});
  }
  cache.add(*key, std::move(entry));
}

void connect(py::dict numbers, uintptr_t launch, uintptr_t encode, uintptr_t current_context,
             uintptr_t error_string, bool on_cpu) {
  operations = numbers.release().ptr();
  driver = {reinterpret_cast<decltype(Driver::launch)>(launch),
            reinterpret_cast<decltype(Driver::encode)>(encode),
            reinterpret_cast<decltype(Driver::current_context)>(current_context),
            reinterpret_cast<decltype(Driver::error_string)>(error_string)};
  backend = on_cpu ? c10::kCPU : c10::kCUDA;
}

PyMethodDef warm_calls[] = {
    {"run_public", from_python<run_public>, METH_O, nullptr},
    {"run_below_autograd", from_python<run_below_autograd>, METH_O, nullptr},
    {},
};

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  PyModule_AddFunctions(module.ptr(), warm_calls);
  module.def("connect", connect);
  module.def("remember", remember);
  module.def("clear", [] { cache.clear(); });
  module.def("size", [] { return cache.size(); });
  module.def("set_settings", [](int64_t number) { current_settings = number; });
  module.def("set_plain", [](int64_t operation) { plain_operation = operation; });
  module.def("track", [](int64_t operation, int64_t rank, bool b_is_weight) {
    signatures[operation] = {rank, b_is_weight};
  });
  module.def("register_product", register_product);
  module.def("describe", [](const std::string& text, int64_t operation) {
    descriptions.add(text, operation);
  });
  module.def("register_aten", register_aten);
  module.def("set_overriding", [](bool on) { is_overriding = on; });
}

}  // namespace tritongemm
