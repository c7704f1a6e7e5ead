// A stand-in for the CUDA driver. It runs nothing: it hands each launch to `on_launch`.
#include <stdint.h>
#include <string.h>

void (*on_launch)(const void* config, void* function, void** parameters);

int cuLaunchKernelEx(const void* config, void* function, void** parameters, void** extra) {
  on_launch(config, function, parameters);
  return 0;
}

// The descriptor holds its arguments, and starts with bit 85 set.
int cuTensorMapEncodeTiled(uint64_t* map, int type, uint32_t rank, uint64_t address,
                           const uint64_t* sizes, const uint64_t* strides, const uint32_t* box,
                           const uint32_t* steps, int interleave, int swizzle, int promotion,
                           int fill) {
  if ((uintptr_t)map % 64 || address % 16) return 1;
  memset(map, 0, 128);
  map[0] = address;
  map[1] =
      1 << 21 | type | rank << 4 | interleave << 8 | swizzle << 10 | promotion << 13 | fill << 16;
  for (uint32_t i = 0; i < rank; ++i) {
    map[2 + i] = sizes[i];
    map[6 + i] = i + 1 < rank ? strides[i] : 0;
    map[10 + i] = box[i] << 8 | steps[i];
  }
  return 0;
}

// A function's handle is the address of its cubin.
int cuModuleLoadData(const void** module, const void* cubin) { return *module = cubin, 0; }
int cuModuleGetFunction(void** function, void* module, const char* name) {
  return *function = module, 0;
}
int cuFuncGetAttribute(int* value, int attribute, void* function) {
  return *value = attribute ? 0 : 1024, 0;
}
int cuDeviceGetAttribute(int* value, int attribute, int device) { return *value = 232448, 0; }
int cuCtxGetCurrent(void** context) { return *context = context, 0; }
int cuGetErrorString(int code, const char** text) { return *text = "refused", 0; }
int cuDriverGetVersion(int* version) { return *version = 99000, 0; }
int cuPointerGetAttribute(uint64_t* value, int attribute, uint64_t pointer) {
  return *value = pointer, 0;
}
