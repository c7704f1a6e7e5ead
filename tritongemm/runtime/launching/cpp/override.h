// The kernels of override(), in front of those of models/override/aten.py. They run warm
// calls, pass every call on while the override is off, and leave the rest to Python.
#pragma once

#include "cache.h"
#include "registration.h"

namespace tritongemm {

inline std::atomic<bool> is_overriding;

class AtenKernel : public c10::OperatorKernel {
 public:
  // `operation` is -1 for an operator that only Python runs.
  AtenKernel(const c10::OperatorHandle& op, int64_t operation, bool adds)
      : in_python_(op.getComputedKernelForDispatchKey(c10::DispatchKey::BackendSelect)),
        operation_(operation),
        adds_(adds),
        count_(op.schema().arguments().size()),
        has_out_(op.schema().arguments().back().is_out()) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const auto below = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER,
                                                  c10::DispatchKey::BackendSelect);
    const auto ours = backend == c10::kCUDA ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
    if (!is_overriding || below.highestPriorityTypeId() != ours) {
      return op.redispatchBoxed(below, stack);
    }
    // The arguments are (a, b) or (bias, a, b, beta, alpha), and then any out.
    const c10::IValue* arguments = &stack->back() - (count_ - 1);
    if (operation_ >= 0 && (!adds_ || (is_one(arguments[3]) && is_one(arguments[4])))) {
      const auto tensor = [&](size_t i) { return &arguments[i].toTensor(); };
      Call call{operation_, {tensor(adds_), tensor(adds_ + 1), adds_ ? tensor(0) : nullptr}};
      if (has_out_) call.out = tensor(count_ - 1);
      if (const auto entry = cache.find(call)) {
        if (!entry->program) return op.redispatchBoxed(below, stack);
        if (Results results = entry->run(call); !results.empty()) {
          torch::jit::drop(*stack, count_);
          return torch::jit::push(*stack, std::move(results[0]));
        }
      }
    }
    in_python_.callBoxed(op, keys, stack);
  }

 private:
  static bool is_one(const c10::IValue& x) {
    return (x.isInt() && x.toInt() == 1) || (x.isDouble() && x.toDouble() == 1);
  }

  const c10::SafeKernelFunction in_python_;
  const int64_t operation_;
  const bool adds_;
  const size_t count_;
  const bool has_out_;
};

inline void register_aten(const std::string& name, const std::string& overload, int64_t operation,
                          bool adds) {
  const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow(("aten::" + name).c_str(), overload.c_str());
  register_for_good(op, c10::DispatchKey::BackendSelect,
                    std::make_unique<AtenKernel>(op, operation, adds));
}

}  // namespace tritongemm
