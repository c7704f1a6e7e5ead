// Rung 4: several outputs for each thread.
//
// So far each multiply-add has needed two values from shared memory, which cannot deliver them as
// fast as the arithmetic units use them. Registers can. A thread that owns an 8 × 8 patch of the
// output reads 8 values of A and 8 of B, and gets 64 multiply-adds out of them.
#pragma once

#include "gemm.cuh"

namespace register_tiled {

constexpr int BM = 128, BN = 128, BK = 16;  // A block's tile, and its step along K.
constexpr int TM = 8, TN = 8;               // A thread's patch.
constexpr int THREADS = (BM / TM) * (BN / TN);
constexpr int BLOCKS_PER_SM = 2;  // Caps registers, so one block computes while another loads.

template <typename T>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) kernel(Gemm<T> g) {
  __shared__ float a[BM][BK];
  __shared__ float b[BK][BN];

  const Position corner = tile_corner(g.n, BM, BN);
  const int patch_row = threadIdx.x / (BN / TN) * TM;
  const int patch_col = threadIdx.x % (BN / TN) * TN;

  // Registers cannot be indexed at run time: every loop over `sums` has to be unrolled.
  float sums[TM][TN] = {};
  for (int64_t k0 = 0; k0 < g.k; k0 += BK) {
    // There are now more elements than threads. Neighbours still load neighbours, to coalesce.
#pragma unroll
    for (int pass = 0; pass < BM * BK / THREADS; ++pass) {
      const int row = pass * (THREADS / BK) + threadIdx.x / BK, k = threadIdx.x % BK;
      a[row][k] = g.load_a(corner.row + row, k0 + k);
    }
#pragma unroll
    for (int pass = 0; pass < BK * BN / THREADS; ++pass) {
      const int k = pass * (THREADS / BN) + threadIdx.x / BN, col = threadIdx.x % BN;
      b[k][col] = g.load_b(k0 + k, corner.col + col);
    }
    __syncthreads();

    // An outer product for each k. The compiler reads each of its 16 values only once.
#pragma unroll
    for (int k = 0; k < BK; ++k) {
#pragma unroll
      for (int i = 0; i < TM; ++i) {
#pragma unroll
        for (int j = 0; j < TN; ++j) sums[i][j] += a[patch_row + i][k] * b[k][patch_col + j];
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < TM; ++i) {
#pragma unroll
    for (int j = 0; j < TN; ++j) {
      g.store(corner.row + patch_row + i, corner.col + patch_col + j, sums[i][j]);
    }
  }
}

extern "C" Launch configure_register_tiled(Request r) {
  return {r.pick(kernel<float>, kernel<half>), r.tiles(BM, BN), THREADS};
}

}  // namespace register_tiled
