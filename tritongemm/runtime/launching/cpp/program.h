// A linked program, and how it is launched. linking.py describes the fields, and runner.py does in
// Python what this file does.
#pragma once

#include <c10/util/Exception.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <optional>
#include <vector>

namespace tritongemm {

// What follows is cuda.h's, so that building needs no CUDA toolkit.
struct alignas(128) EncodedMap {
  uint64_t words[16];
};

struct LaunchAttribute {
  int id;
  uint64_t value[8];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

constexpr LaunchAttribute kDependentLaunch{/*PROGRAMMATIC_STREAM_SERIALIZATION*/ 6, {1}};
constexpr int kNoInterleave = 0, kL2Promotion128B = 2, kFillWithZeros = 0;
constexpr int kMaxRank = 5;

struct Driver {
  int (*launch)(const LaunchConfig*, void* function, void** parameters, void** extra);
  int (*encode)(EncodedMap*, int data_type, uint32_t rank, uint64_t address, const uint64_t* sizes,
                const uint64_t* strides, const uint32_t* box, const uint32_t* element_strides,
                int interleave, int swizzle, int promotion, int fill);
  int (*current_context)(void**);
  int (*error_string)(int, const char**);

  void check(int status) const {
    const char* text = nullptr;
    if (status != 0) error_string(status, &text);
    TORCH_CHECK(status == 0, "CUDA error: ", text ? text : "unknown", " (code ", status, ")");
  }
};

inline Driver driver;

// The addresses of the call's tensors, then of its results, and last of the workspace.
using Addresses = c10::SmallVector<uint64_t, 8>;

struct Place {
  int position;  // -1 is the workspace.
  int64_t offset;

  uint64_t in(const Addresses& addresses) const {
    return (position < 0 ? addresses.back() : addresses[position]) + offset;
  }
};

struct PointerSlot {
  int slot;
  Place place;
};

struct NumberSlot {
  int slot, position;
};

struct IsBelowSlot {
  int slot;
  Place place, other;
};

struct DescriptorSlot {
  int slot;
  Place place;
  std::optional<Place> second_place;
  int data_type, swizzle;
  std::vector<uint64_t> sizes, stride_bytes;
  std::vector<uint32_t> box;
  bool clears_bit_85;

  uint64_t distance(const Addresses& addresses) const {
    const uint64_t first = place.in(addresses), second = second_place->in(addresses);
    return std::max(first, second) - std::min(first, second);
  }

  void encode(EncodedMap& map, const Addresses& addresses) const {
    uint64_t address = place.in(addresses), strides[kMaxRank] = {};
    std::copy(stride_bytes.begin(), stride_bytes.end(), strides);
    if (second_place) {
      address = std::min(address, second_place->in(addresses));
      strides[stride_bytes.size() - 1] = distance(addresses);
    }
    constexpr uint32_t every_element[kMaxRank] = {1, 1, 1, 1, 1};
    driver.check(driver.encode(&map, data_type, sizes.size(), address, sizes.data(), strides,
                               box.data(), every_element, kNoInterleave, swizzle, kL2Promotion128B,
                               kFillWithZeros));
    if (clears_bit_85) map.words[1] &= ~(uint64_t{1} << (85 - 64));
  }
};

struct Launch {
  // Three operands and nine outputs fit with room to spare.
  static constexpr size_t kMaxDescriptors = 16;

  void* function;
  LaunchConfig config;
  std::vector<uint64_t> slots;
  std::vector<PointerSlot> pointers;
  std::vector<NumberSlot> numbers;
  std::vector<IsBelowSlot> comparisons;
  std::vector<DescriptorSlot> descriptors;

  void start(const Addresses& addresses, const double* call_numbers, void* stream) const {
    c10::SmallVector<uint64_t, 96> values(slots.begin(), slots.end());
    c10::SmallVector<void*, 96> parameters;
    for (uint64_t& value : values) parameters.push_back(&value);
    for (const auto& x : pointers) values[x.slot] = x.place.in(addresses);
    for (const auto& x : numbers) std::memcpy(&values[x.slot], call_numbers + x.position, 8);
    for (const auto& x : comparisons)
      values[x.slot] = x.place.in(addresses) < x.other.in(addresses);
    EncodedMap maps[kMaxDescriptors];
    for (size_t i = 0; i < descriptors.size(); ++i) {
      descriptors[i].encode(maps[i], addresses);
      parameters[descriptors[i].slot] = &maps[i];
    }
    LaunchConfig on_stream = config;
    on_stream.stream = stream;
    driver.check(driver.launch(&on_stream, function, parameters.data(), nullptr));
  }
};

struct Program {
  // TMA's strides must be under this.
  static constexpr uint64_t kMaxStrideBytes = uint64_t{1} << 40;

  int64_t workspace_bytes = 0;
  std::vector<Launch> launches;

  // Whether one descriptor can span each pair of tensors that it must.
  bool reaches(const Addresses& addresses) const {
    for (const Launch& launch : launches) {
      for (const DescriptorSlot& x : launch.descriptors) {
        if (!x.second_place) continue;
        const uint64_t distance = x.distance(addresses);
        if (distance == 0 || distance >= kMaxStrideBytes) return false;
      }
    }
    return true;
  }
};

}  // namespace tritongemm
