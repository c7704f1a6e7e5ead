// The kernels of `tritongemm::product`, in front of those of dispatch/product_operator.py.
// They run the warm calls that record no derivative, as a compiled graph's are, without Python.
#pragma once

#include "autograd.h"
#include "registration.h"

namespace tritongemm {

// The number of the operation that each description stands for. Python reads them, and tells us.
class Descriptions {
 public:
  static constexpr size_t kCapacity = 4096;  // native.py numbers no more operations than this.

  std::optional<int64_t> find(const std::string& text) {
    const std::lock_guard lock(mutex_);
    const auto found = operations_.find(text);
    return found == operations_.end() ? std::nullopt : std::optional(found->second);
  }

  void add(const std::string& text, int64_t operation) {
    const std::lock_guard lock(mutex_);
    if (operations_.size() < kCapacity) operations_[text] = operation;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<std::string, int64_t> operations_;
};

// It is never destroyed, since another thread may be inside it when the process ends.
inline Descriptions& descriptions = *new Descriptions;

class ProductKernel : public c10::OperatorKernel {
 public:
  ProductKernel(const c10::OperatorHandle& op, c10::DispatchKey key)
      : in_python_(op.getComputedKernelForDispatchKey(key)),
        is_above_autograd_(!c10::isBackendDispatchKey(key)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const Results results = run(torch::jit::last(*stack, kArgumentCount));
    if (results.empty()) return in_python_.callBoxed(op, keys, stack);
    torch::jit::drop(*stack, kArgumentCount);
    stack->emplace_back(at::TensorList(results));
  }

 private:
  enum Argument { kA, kB, kBias, kOthers, kNumbers, kDescription, kArgumentCount };

  // Returns nothing if Python must do this call.
  Results run(c10::ArrayRef<c10::IValue> arguments) const {
    const auto operation = descriptions.find(arguments[kDescription].toStringRef());
    if (!operation) return {};
    const c10::IValue& bias = arguments[kBias];
    Call call{*operation,
              {&arguments[kA].toTensor(), &arguments[kB].toTensor(),
               bias.isNone() ? nullptr : &bias.toTensor()}};
    for (const c10::IValue& x : arguments[kOthers].toListRef())
      call.tensors.push_back(&x.toTensor());
    for (const c10::IValue& x : arguments[kNumbers].toListRef())
      call.numbers.push_back(x.toDouble());
    if (is_above_autograd_ && (!is_eager() || any(call, needs_gradient) || any(call, has_tangent)))
      return {};
    return cache.run(call);
  }

  const c10::SafeKernelFunction in_python_;
  const bool is_above_autograd_;
};

// A call meets autograd's key first even with gradients off, and the backend's in inference mode.
inline void register_product() {
  using Key = c10::DispatchKey;
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("tritongemm::product", "");
  const bool is_cuda = backend == c10::kCUDA;
  for (Key key : {is_cuda ? Key::AutogradCUDA : Key::AutogradCPU, is_cuda ? Key::CUDA : Key::CPU})
    register_for_good(op, key, std::make_unique<ProductKernel>(op, key));
}

}  // namespace tritongemm
