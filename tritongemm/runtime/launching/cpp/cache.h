// Finds the program of a warm call by its operation and its tensors' metadata, and runs it.
// Whatever is not plainly a repeat of an earlier call is a miss, and Python then does it.
#pragma once

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/hash.h>

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "program.h"

namespace tritongemm {

using Results = c10::SmallVector<at::Tensor, 2>;

struct Call {
  int64_t operation;                               // The number that native.py gave it.
  c10::SmallVector<const at::Tensor*, 6> tensors;  // Null for one that was left out.
  c10::SmallVector<double, 2> numbers = {};
  const at::Tensor* out = nullptr;
};

// What the choice of a program depends on besides the call.
struct Mode {
  int64_t settings;
  bool allows_tf32, is_deterministic;
};

inline std::atomic<int64_t> current_settings;
inline c10::DeviceType backend = c10::kCUDA;  // The tests' stand-in for the driver uses the CPU.

inline Mode current_mode() {
  const at::Context& context = at::globalContext();
  const auto precision = context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL);
  return {current_settings, precision == at::Float32Precision::TF32,
          context.deterministicAlgorithms()};
}

// Whether its elements are what its memory holds, or their conjugates, and the dispatcher has no
// other rule for it.
inline bool is_ordinary(const at::Tensor& x) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet ordinary{Key::Dense,           Key::AutogradFunctionality,
                                         Key::ADInplaceOrView, Key::Conjugate,
                                         Key::AutocastCUDA,    Key::AutocastCPU};
  return x.defined() && (x.key_set() - ordinary).highestFunctionalityKey() == Key::Undefined &&
         x.device().type() == backend && x.has_storage();
}

// The bytes from a tensor's first element to the end of its last.
inline int64_t extent_bytes(const at::Tensor& x) {
  return at::detail::computeStorageNbytes(x.sizes(), x.strides(), x.itemsize());
}

inline uint64_t address_of(const at::Tensor& x) {
  return reinterpret_cast<uint64_t>(x.const_data_ptr());
}

using Key = c10::SmallVector<int64_t, 48>;

// A call has no key if a tensor is not ordinary, or if its storage was freed.
inline std::optional<Key> key_of(const Call& call, const Mode& mode) {
  Key key{call.operation, mode.settings, mode.is_deterministic};
  auto add = [&](const at::Tensor* x) {
    key.push_back(x ? 1 : 0);
    if (!x) return true;
    if (!is_ordinary(*x)) return false;
    const int64_t end = x->storage_offset() * x->itemsize() + extent_bytes(*x);
    if (end > static_cast<int64_t>(x->storage().nbytes())) return false;
    key.append({static_cast<int64_t>(x->scalar_type()), x->device().index(), x->is_conj(),
                address_of(*x) % 16 == 0, x->dim()});
    key.append(x->sizes().begin(), x->sizes().end());
    key.append(x->strides().begin(), x->strides().end());
    return true;
  };
  if (call.tensors.empty() || !call.tensors[0]) return std::nullopt;
  if (!std::all_of(call.tensors.begin(), call.tensors.end(), add) || !add(call.out))
    return std::nullopt;
  // x @ x.T has a program of its own.
  const at::Tensor* second = call.tensors.size() > 1 ? call.tensors[1] : nullptr;
  key.push_back(second && address_of(*second) == address_of(*call.tensors[0]));
  const at::ScalarType dtype = call.tensors[0]->scalar_type();
  key.push_back(mode.allows_tf32 && (dtype == at::kFloat || dtype == at::kComplexFloat));
  return key;
}

struct Result {
  std::vector<int64_t> shape;
  at::ScalarType dtype;
};

struct Entry {
  std::optional<Program> program;  // None if torch keeps this kind of problem.
  std::vector<Result> results;
  std::vector<bool> is_elementwise;  // Whether each tensor may be `out` itself.
  size_t number_count;

  // Returns nothing if Python must do this call after all, and has then launched nothing.
  Results run(const Call& call) const {
    if (!program || call.numbers.size() < number_count || clobbers(call)) return {};
    const c10::Device device = call.tensors[0]->device();
    const c10::DeviceGuard guard(device);
    void* context = nullptr;
    if (driver.current_context(&context) != 0 || !context) return {};  // A thread's first call.

    c10::Allocator* allocator = device.is_cuda()
                                    ? at::detail::getCUDAHooks().getCUDADeviceAllocator()
                                    : c10::GetCPUAllocator();
    Results outputs;
    Addresses addresses;
    for (const at::Tensor* x : call.tensors) addresses.push_back(x ? address_of(*x) : 0);
    for (const Result& result : results) {
      outputs.push_back(call.out ? *call.out : allocate(result, allocator, device));
      addresses.push_back(reinterpret_cast<uint64_t>(outputs.back().mutable_data_ptr()));
    }
    c10::DataPtr workspace;
    try {
      if (program->workspace_bytes) workspace = allocator->allocate(program->workspace_bytes);
    } catch (const c10::OutOfMemoryError&) {
      return {};
    }
    addresses.push_back(reinterpret_cast<uint64_t>(workspace.get()));
    if (!program->reaches(addresses)) return {};

    void* stream = nullptr;
    if (device.is_cuda())
      stream = c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(device).native_handle();
    for (const Launch& launch : program->launches)
      launch.start(addresses, call.numbers.data(), stream);
    return outputs;
  }

 private:
  static at::Tensor allocate(const Result& result, c10::Allocator* allocator, c10::Device device) {
    const c10::DispatchKeySet keys(device.is_cuda() ? c10::DispatchKey::CUDA
                                                    : c10::DispatchKey::CPU);
    return at::detail::empty_generic(result.shape, allocator, keys, result.dtype, std::nullopt);
  }

  // Whether writing to `out` could change an element that is still to be read.
  bool clobbers(const Call& call) const {
    if (!call.out) return false;
    const at::Tensor& out = *call.out;
    // Python raises the error for this.
    if (out.is_inference() && !c10::InferenceMode::is_enabled()) return true;
    for (size_t i = 0; i < call.tensors.size(); ++i) {
      if (!call.tensors[i]) continue;
      const at::Tensor& x = *call.tensors[i];
      const bool overlaps = address_of(x) < address_of(out) + extent_bytes(out) &&
                            address_of(out) < address_of(x) + extent_bytes(x);
      const bool is_out = address_of(x) == address_of(out) && x.dtype() == out.dtype() &&
                          x.sizes() == out.sizes() && x.strides() == out.strides();
      if (overlaps && !(is_out && is_elementwise[i])) return true;
    }
    return false;
  }
};

// A full cache drops the entry that was used longest ago.
class Cache {
 public:
  static constexpr size_t kCapacity = 16384;  // An entry takes about 2 KB.

  std::shared_ptr<const Entry> find(const Call& call) {
    const auto key = key_of(call, current_mode());
    if (!key) return nullptr;
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(*key);
    if (found == entries_.end()) return nullptr;
    by_last_use_.splice(by_last_use_.end(), by_last_use_, found->second.use);
    return found->second.entry;
  }

  Results run(const Call& call) {
    const auto entry = find(call);
    return entry ? entry->run(call) : Results{};
  }

  void add(const Key& key, Entry entry) {
    const std::lock_guard lock(mutex_);
    const auto [added, is_new] = entries_.try_emplace(key);
    added->second.entry = std::make_shared<const Entry>(std::move(entry));
    if (is_new) added->second.use = by_last_use_.insert(by_last_use_.end(), &added->first);
    if (entries_.size() > kCapacity) {
      entries_.erase(entries_.find(*by_last_use_.front()));
      by_last_use_.pop_front();
    }
  }

  void clear() {
    const std::lock_guard lock(mutex_);
    by_last_use_.clear();
    entries_.clear();
  }

  size_t size() {
    const std::lock_guard lock(mutex_);
    return entries_.size();
  }

 private:
  struct Hash {
    size_t operator()(const Key& key) const {
      size_t hash = 0;
      for (int64_t word : key) hash = c10::hash_combine(hash, word);
      return hash;
    }
  };
  struct Slot {
    std::shared_ptr<const Entry> entry;
    std::list<const Key*>::iterator use;
  };

  std::mutex mutex_;
  std::list<const Key*> by_last_use_;
  std::unordered_map<Key, Slot, Hash> entries_;
};

// It is never destroyed, since another thread may be inside it when the process ends.
inline Cache& cache = *new Cache;

}  // namespace tritongemm
