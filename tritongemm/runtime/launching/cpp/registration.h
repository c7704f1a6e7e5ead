// Putting a C++ kernel in front of one of our Python kernels in torch's dispatcher.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace tritongemm {

// The kernel is never removed: another thread may be inside it at any time.
template <typename Kernel>
void register_for_good(const c10::OperatorHandle& op, c10::DispatchKey key,
                       std::unique_ptr<Kernel> kernel) {
  struct Silence : c10::WarningHandler {
    // torch would warn that this replaces our own Python kernel.
    void process(const c10::Warning&) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  const c10::OperatorName& name = op.operator_name();
  auto& library = *new torch::Library(torch::Library::IMPL, std::string(*name.getNamespace()), key,
                                      __FILE__, __LINE__);
  library.impl(c10::toString(name).c_str(),
               torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
}

}  // namespace tritongemm
