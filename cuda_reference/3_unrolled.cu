// Rung 3: loops expanded by hand.
//
// Unrolling saves a loop's counter and branch, and puts independent instructions side by side so
// that their latencies overlap. The compiler already unrolls rung 2's inner loop, whose length it
// knows. What it cannot do is merge steps of the outer loop, because no load may cross a barrier.
// Here four steps become one: eight global loads are in flight at once instead of two, and there
// are a quarter as many barriers. The price is longer code and four times the shared memory.
#pragma once

#include "gemm.cuh"

namespace unrolled {

template <typename T, int TILE>
__global__ void __launch_bounds__(TILE * TILE) kernel(Gemm<T> g) {
  constexpr int DEPTH = 4 * TILE;
  __shared__ float a[TILE][DEPTH];
  __shared__ float b[DEPTH][TILE];

  const int y = threadIdx.y, x = threadIdx.x;
  const Position corner = tile_corner(g.n, TILE, TILE);
  const int64_t row = corner.row + y, col = corner.col + x;

  float sum = 0;
  for (int64_t k0 = 0; k0 < g.k; k0 += DEPTH) {
    a[y][x + 0 * TILE] = g.load_a(row, k0 + x + 0 * TILE);
    a[y][x + 1 * TILE] = g.load_a(row, k0 + x + 1 * TILE);
    a[y][x + 2 * TILE] = g.load_a(row, k0 + x + 2 * TILE);
    a[y][x + 3 * TILE] = g.load_a(row, k0 + x + 3 * TILE);
    b[y + 0 * TILE][x] = g.load_b(k0 + y + 0 * TILE, col);
    b[y + 1 * TILE][x] = g.load_b(k0 + y + 1 * TILE, col);
    b[y + 2 * TILE][x] = g.load_b(k0 + y + 2 * TILE, col);
    b[y + 3 * TILE][x] = g.load_b(k0 + y + 3 * TILE, col);
    __syncthreads();

    // The inner loop, eight terms at a time. Each offset is a constant inside its instruction.
#pragma unroll
    for (int i = 0; i < DEPTH; i += 8) {
      sum += a[y][i + 0] * b[i + 0][x];
      sum += a[y][i + 1] * b[i + 1][x];
      sum += a[y][i + 2] * b[i + 2][x];
      sum += a[y][i + 3] * b[i + 3][x];
      sum += a[y][i + 4] * b[i + 4][x];
      sum += a[y][i + 5] * b[i + 5][x];
      sum += a[y][i + 6] * b[i + 6][x];
      sum += a[y][i + 7] * b[i + 7][x];
    }
    __syncthreads();
  }
  g.store(row, col, sum);
}

template <int TILE>
Launch configure(Request r) {
  return {r.pick(kernel<float, TILE>, kernel<half, TILE>), r.tiles(TILE, TILE), TILE, TILE};
}

extern "C" Launch configure_unrolled(Request r) {
  return r.tile == 16 ? configure<16>(r) : configure<32>(r);
}

}  // namespace unrolled
