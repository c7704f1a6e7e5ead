// Rung 3: loops expanded by hand.
//
// Unrolling saves a loop's counter and branch, and puts independent instructions side by side so
// that their latencies overlap. The compiler already unrolls rung 2's inner loop, whose length it
// knows. What it cannot do is merge steps of the outer loop, because no load may cross a barrier.
// Here four steps become one: eight global loads can overlap instead of two, and there are a
// quarter as many barriers. The price is longer code and four times the shared memory.
#pragma once

#include "gemm.cuh"

namespace unrolled {

// Unrolled code also wants more registers. Above 32 for each thread, an SM has room for only one
// block of 1024 threads instead of two, and idles whenever that block waits. Hence the cap.
// (On a GPU with fewer than 2048 threads for each SM, the compiler warns and ignores it.)
template <typename T, int TILE>
__global__ void __launch_bounds__(TILE * TILE, 2048 / (TILE * TILE)) kernel(Gemm<T> g) {
  constexpr int DEPTH = 4 * TILE;
  __shared__ __align__(16) float a[TILE][DEPTH + 4];
  __shared__ __align__(16) float b[TILE][DEPTH + 4];

  const int y = threadIdx.y, x = threadIdx.x;
  const Position corner = tile_corner(g.n, TILE, TILE);
  const int64_t row = corner.row + y, col = corner.col + x;
  const Place mine(y * TILE + x, TILE);

  float sum = 0;
  for (int64_t k0 = 0; k0 < g.k; k0 += DEPTH) {
    a[y][x + 0 * TILE] = g.load_a(row, k0 + x + 0 * TILE);
    a[y][x + 1 * TILE] = g.load_a(row, k0 + x + 1 * TILE);
    a[y][x + 2 * TILE] = g.load_a(row, k0 + x + 2 * TILE);
    a[y][x + 3 * TILE] = g.load_a(row, k0 + x + 3 * TILE);
    b[x][y + 0 * TILE] = g.load_b(k0 + y + 0 * TILE, col);
    b[x][y + 1 * TILE] = g.load_b(k0 + y + 1 * TILE, col);
    b[x][y + 2 * TILE] = g.load_b(k0 + y + 2 * TILE, col);
    b[x][y + 3 * TILE] = g.load_b(k0 + y + 3 * TILE, col);
    __syncthreads();

    // The inner loop, eight terms at a time. Each offset is a constant inside its instruction.
#pragma unroll
    for (int i = 0; i < DEPTH; i += 8) {
      sum += a[mine.row][i + 0] * b[mine.col][i + 0];
      sum += a[mine.row][i + 1] * b[mine.col][i + 1];
      sum += a[mine.row][i + 2] * b[mine.col][i + 2];
      sum += a[mine.row][i + 3] * b[mine.col][i + 3];
      sum += a[mine.row][i + 4] * b[mine.col][i + 4];
      sum += a[mine.row][i + 5] * b[mine.col][i + 5];
      sum += a[mine.row][i + 6] * b[mine.col][i + 6];
      sum += a[mine.row][i + 7] * b[mine.col][i + 7];
    }
    __syncthreads();
  }
  g.store(corner.row + mine.row, corner.col + mine.col, sum);
}

template <int TILE>
Launch configure(Request r) {
  return {r.pick(kernel<float, TILE>, kernel<half, TILE>), r.tiles(TILE, TILE), TILE, TILE};
}

extern "C" Launch configure_unrolled(Request r) {
  return r.tile == 16 ? configure<16>(r) : configure<32>(r);
}

}  // namespace unrolled
