// Rung 7: tensor cores, for fp16 only.
//
// With WMMA, a whole warp multiplies 16 × 16 fragments that are spread over its registers. That
// is so much faster than scalar arithmetic that feeding it is the whole problem, and every earlier
// idea returns: shared tiles, a large patch (now a warp's), vectors, padding and overlap.
#pragma once

#include <cuda_pipeline.h>
#include <mma.h>

#include "gemm.cuh"

namespace tensor_core {

namespace wmma = nvcuda::wmma;

constexpr int BM = 128, BN = 128, BK = 32;  // A block's tile, and its step along K.
constexpr int WM = 64, WN = 64;             // A warp's patch.
constexpr int STAGES = 3;                   // As many as fit in the 64 KB of sm_75.
constexpr int THREADS = (BM / WM) * (BN / WN) * WARP;
constexpr int BLOCKS_PER_SM = 2;
constexpr int F = 16;  // The side of a fragment.
constexpr int V = Vector<half>::SIZE;

using FragmentA = wmma::fragment<wmma::matrix_a, F, F, F, half, wmma::row_major>;
using FragmentB = wmma::fragment<wmma::matrix_b, F, F, F, half, wmma::row_major>;
using FragmentSum = wmma::fragment<wmma::accumulator, F, F, F, float>;

// A fragment is read eight rows at a time. One vector of padding puts those in different banks.
struct Tiles {
  half a[BM][BK + V];
  half b[BK][BN + V];
};

union alignas(32) Shared {
  Tiles stages[STAGES];
  float results[THREADS / WARP][F * F];  // One fragment for each warp, once the tiles are done.
};

// Starts to copy the part of a rows × cols matrix at `corner`. From sm_80 on, the data goes
// straight to shared memory and holds no registers on the way; on sm_75 this is a plain copy.
template <int HEIGHT, int WIDTH>
__device__ void start_copy(half (&tile)[HEIGHT][WIDTH + V], const half* matrix, int64_t rows,
                           int64_t cols, Position corner) {
  constexpr int ROWS_PER_PASS = THREADS * V / WIDTH;
  const int y = threadIdx.x * V / WIDTH, x = threadIdx.x * V % WIDTH;
  const int64_t row = corner.row + y, col = corner.col + x;
  const half* from = matrix + row * cols + col;
#pragma unroll
  for (int i = 0; i < HEIGHT; i += ROWS_PER_PASS) {
    if (row + i < rows && col < cols) {
      __pipeline_memcpy_async(&tile[y + i][x], from + i * cols, sizeof(Vector<half>));
    } else {
      Vector<half>{}.write(&tile[y + i][x]);
    }
  }
}

__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) kernel(Gemm<half> g) {
  extern __shared__ Shared memory[];
  const Position corner = tile_corner(g.n, BM, BN);
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  const int patch_row = warp / (BN / WN) * WM, patch_col = warp % (BN / WN) * WN;

  const auto start_stage = [&](int stage, int64_t k0) {
    start_copy<BM, BK>(memory->stages[stage].a, g.a, g.m, g.k, {corner.row, k0});
    start_copy<BK, BN>(memory->stages[stage].b, g.b, g.k, g.n, {k0, corner.col});
    __pipeline_commit();
  };
  for (int stage = 0; stage < STAGES - 1; ++stage) start_stage(stage, stage * BK);

  FragmentSum sums[WM / F][WN / F] = {};
  int current = 0;
  for (int64_t k0 = 0; k0 < g.k; k0 += BK, current = (current + 1) % STAGES) {
    // Past this barrier the current stage has arrived, and the one before it is free to refill.
    __pipeline_wait_prior(STAGES - 2);
    __syncthreads();
    start_stage((current + STAGES - 1) % STAGES, k0 + (STAGES - 1) * BK);

    const Tiles& tiles = memory->stages[current];
#pragma unroll
    for (int k = 0; k < BK; k += F) {
      FragmentB b[WN / F];
#pragma unroll
      for (int j = 0; j < WN / F; ++j) {
        wmma::load_matrix_sync(b[j], &tiles.b[k][patch_col + j * F], BN + V);
      }
#pragma unroll
      for (int i = 0; i < WM / F; ++i) {
        FragmentA a;
        wmma::load_matrix_sync(a, &tiles.a[patch_row + i * F][k], BK + V);
#pragma unroll
        for (int j = 0; j < WN / F; ++j) wmma::mma_sync(sums[i][j], a, b[j], sums[i][j]);
      }
    }
  }
  __pipeline_wait_prior(0);
  __syncthreads();

  // WMMA does not say which thread holds which element, so each fragment passes through shared
  // memory, from where each thread stores one vector.
  float* result = memory->results[warp];
#pragma unroll
  for (int i = 0; i < WM / F; ++i) {
#pragma unroll
    for (int j = 0; j < WN / F; ++j) {
      wmma::store_matrix_sync(result, sums[i][j], F, wmma::mem_row_major);
      __syncwarp();
      g.store_vector(corner.row + patch_row + i * F + lane * V / F,
                     corner.col + patch_col + j * F + lane * V % F, result + lane * V);
      __syncwarp();
    }
  }
}

extern "C" Launch configure_tensor_core(Request r) {
  return {(const void*)kernel, r.tiles(BM, BN), THREADS, 1, sizeof(Shared)};
}

}  // namespace tensor_core
