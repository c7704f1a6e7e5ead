// Rung 1: one thread for each output.
//
// A thread walks along a row of A and down a column of B: 2K global loads for K multiply-adds.
// The caches absorb most of them, but the load/store unit still has to issue every one.
#pragma once

#include "gemm.cuh"

namespace naive {

constexpr int ROWS = 8, COLS = WARP;

template <typename T>
__global__ void kernel(Gemm<T> g) {
  // The 32 threads of a warp differ in threadIdx.x, so x must run along a row. Then they read one
  // element of A and 32 neighbours in B, which coalesce into a few 32-byte sectors. With x down a
  // column, each thread would need a sector of its own.
  const Position corner = tile_corner(g.n, ROWS, COLS);
  const int64_t row = corner.row + threadIdx.y;
  const int64_t col = corner.col + threadIdx.x;
  if (row >= g.m || col >= g.n) return;

  float sum = 0;
  for (int64_t i = 0; i < g.k; ++i) {
    sum += float(g.a[row * g.k + i]) * float(g.b[i * g.n + col]);
  }
  g.store(row, col, sum);
}

extern "C" Launch configure_naive(Request r) {
  return {r.pick(kernel<float>, kernel<half>), r.tiles(ROWS, COLS), COLS, ROWS};
}

}  // namespace naive
