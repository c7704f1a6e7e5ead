// The baseline: the textbook triple loop, with the rows of the output divided among threads.
#include <cstdint>

extern "C" void cpu_gemm(const float* a, const float* b, float* out, int64_t m, int64_t n,
                         int64_t k, int threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t row = 0; row < m; ++row) {
    for (int64_t col = 0; col < n; ++col) {
      float sum = 0;
      for (int64_t i = 0; i < k; ++i) sum += a[row * k + i] * b[i * n + col];
      out[row * n + col] = sum;
    }
  }
}
