// a @ b + bias under autograd and autocast. dispatch/derivative.py covers every case in Python.
// Here b is a matrix, or has a's batch.
#pragma once

#include <ATen/ExpandUtils.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>

#include "cache.h"

namespace at::autocast {
// The header that declares this takes longer to compile than all of the runner.
TORCH_API Tensor cached_cast(ScalarType type, const Tensor& x, c10::DeviceType device);
TORCH_API ScalarType get_autocast_dtype(c10::DeviceType device);
}  // namespace at::autocast

namespace tritongemm {

// The number that native.py gave to the product with no options.
inline int64_t plain_operation;

// Whether no tracer, transform or mode would see an operator.
inline bool is_eager() {
  const auto added = c10::impl::tls_local_dispatch_key_set().included_ - c10::default_included_set;
  return added.highestFunctionalityKey() == c10::DispatchKey::Undefined &&
         !at::impl::torch_function_mode_enabled();
}

inline bool is_autocasting() {
  using Key = c10::DispatchKey;
  return !c10::impl::tls_is_dispatch_key_excluded(backend == c10::kCUDA ? Key::AutocastCUDA
                                                                        : Key::AutocastCPU);
}

inline bool needs_gradient(const at::Tensor* x) {
  return x && c10::GradMode::is_enabled() && x->requires_grad();
}

inline bool has_tangent(const at::Tensor* x) { return x && x->_fw_grad(0).defined(); }

inline bool any(const Call& call, bool (*holds)(const at::Tensor*)) {
  return std::any_of(call.tensors.begin(), call.tensors.end(), holds) || holds(call.out);
}

// Multiplies straight from the cache if it can, and otherwise through the operator.
inline at::Tensor product(const at::Tensor& a, const at::Tensor& b) {
  const Call call{plain_operation, {&a, &b, nullptr}};
  if (is_eager() && !is_autocasting() && !any(call, needs_gradient) && !any(call, has_tangent)) {
    if (Results results = cache.run(call); !results.empty()) return results[0];
  }
  static const auto gemm = c10::Dispatcher::singleton().findSchemaOrThrow("tritongemm::gemm", "");
  const c10::IValue none;
  torch::jit::Stack stack{a, b, none, 1.0, 1.0, none, none, none};
  // torch's loop over the gradients of `is_grads_batched` must come before `gemm` decomposes.
  const c10::DispatchKeySet batched(c10::DispatchKey::Batched);
  if ((a.key_set() | b.key_set()).has_any(batched)) {
    gemm.redispatchBoxed(batched, &stack);
  } else {
    gemm.callBoxed(stack);
  }
  return stack[0].toTensor();
}

inline bool is_column_major(const at::Tensor& x) { return x.stride(-2) == 1 && x.stride(-1) != 1; }

// Returns left @ right, laid out as the operand whose gradient it is.
inline at::Tensor gradient(const at::Tensor& left, const at::Tensor& right, bool column_major) {
  return column_major ? product(right.mT(), left.mT()).mT() : product(left, right);
}

struct Gemm : torch::autograd::Function<Gemm> {
  using Context = torch::autograd::AutogradContext;
  using Tensors = torch::autograd::variable_list;

  static constexpr bool is_traceable = true;  // Compiled autograd may trace the backward pass.

  // It saves just what Python does: a checkpoint may run one of them, and later the other.
  // The result is there already. It comes by pointer, or autograd would take it for an input.
  static at::Tensor forward(Context* context, const at::Tensor& a, const at::Tensor& b,
                            const std::optional<at::Tensor>& bias, Results* results) {
    context->save_for_backward(
        {b.requires_grad() ? a : at::Tensor(), a.requires_grad() ? b : at::Tensor()});
    context->saved_data["layouts"] =
        std::vector<bool>{is_column_major(a), is_column_major(b), b.dim() == 2};
    if (bias) context->saved_data["bias_shape"] = bias->sizes();
    return std::move(results->front());
  }

  static Tensors backward(Context* context, Tensors grads) {
    const Tensors saved = context->get_saved_variables();
    const at::Tensor &a = saved[0], &b = saved[1], &grad = grads[0];
    const auto layouts = context->saved_data["layouts"].toBoolList();
    const bool a_by_columns = layouts[0], b_by_columns = layouts[1];
    const bool b_is_matrix = layouts[2];

    Tensors results(4);
    if (context->needs_input_grad(0)) results[0] = gradient(grad, b.mT().conj(), a_by_columns);
    if (context->needs_input_grad(1)) {
      // The sum over the batch joins the sum over K.
      const auto rows = [&](const at::Tensor& x) {
        if (!b_is_matrix || x.dim() == 2) return x;
        c10::SymInt count = 1;
        for (int64_t dim = 0; dim + 1 < x.dim(); ++dim) count *= x.sym_size(dim);
        return x.reshape_symint({count, x.sym_size(-1)});  // Batched gradients have no `flatten`.
      };
      results[1] = gradient(rows(a).mT().conj(), rows(grad), b_by_columns);
    }
    const auto bias = context->saved_data.find("bias_shape");
    if (bias != context->saved_data.end() && context->needs_input_grad(2)) {
      results[2] = grad.sum_to_size_symint(bias->second.toSymIntVector());
    }
    return results;
  }
};

// What a public function asks of its operands, beyond what the operator does.
struct Signature {
  int64_t rank;  // The rank that both must have, or 0 for any.
  bool b_is_weight;
};

// Runs a product under autocast or autograd. It takes only a, b and perhaps a bias, and returns
// nothing for any other call.
inline Results run_tracked(const Call& call, Signature signature) {
  const auto is_given = [](const at::Tensor* x) { return x != nullptr; };
  const auto is_unusual = [](const at::Tensor* x) { return x && !is_ordinary(*x); };
  if (call.out || !call.tensors[0] || !call.tensors[1] || any(call, is_unusual) ||
      std::any_of(call.tensors.begin() + 3, call.tensors.end(), is_given)) {
    return {};
  }
  const at::IntArrayRef left = call.tensors[0]->sizes(), right = call.tensors[1]->sizes();
  const int64_t rank = left.size(), b_rank = right.size();
  if (rank < 2 || b_rank < 2 || (signature.rank && (rank != signature.rank || b_rank != rank)))
    return {};
  if (b_rank > 2 &&
      (signature.b_is_weight || left.slice(0, rank - 2) != right.slice(0, b_rank - 2)))
    return {};

  const auto cast = [](const at::Tensor& x) {
    if (!is_autocasting()) return x;
    return at::autocast::cached_cast(at::autocast::get_autocast_dtype(backend), x, backend);
  };
  const at::Tensor a = cast(*call.tensors[0]), given_b = cast(*call.tensors[1]);
  const at::Tensor b = signature.b_is_weight ? given_b.t() : given_b;
  const auto bias = call.tensors[2] ? std::optional(cast(*call.tensors[2])) : std::nullopt;
  Results results = cache.run({plain_operation, {&a, &b, bias ? &*bias : nullptr}});
  if (results.empty() || !any(call, needs_gradient)) return results;
  return {Gemm::apply(a, b, bias, &results)};
}

}  // namespace tritongemm
