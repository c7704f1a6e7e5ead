// Rung 2: tiles in shared memory.
//
// The threads of a block need the same rows of A and columns of B. So each loads one element of
// a TILE × TILE square of both into shared memory, where TILE threads use it. Global loads for
// each output fall from 2K to 2K / TILE.
#pragma once

#include "gemm.cuh"

namespace shared {

template <typename T, int TILE>
__global__ void kernel(Gemm<T> g) {
  // Holding floats means that an fp16 element is converted once, not at each of its uses.
  __shared__ float a[TILE][TILE];
  __shared__ float b[TILE][TILE];

  const int y = threadIdx.y, x = threadIdx.x;
  const Position corner = tile_corner(g.n, TILE, TILE);
  const int64_t row = corner.row + y, col = corner.col + x;

  // A thread past the edge cannot leave early: the others need its loads and wait for it.
  float sum = 0;
  for (int64_t k0 = 0; k0 < g.k; k0 += TILE) {
    a[y][x] = g.load_a(row, k0 + x);
    b[y][x] = g.load_b(k0 + y, col);
    __syncthreads();  // Nobody reads the tiles until they are whole.

    for (int i = 0; i < TILE; ++i) sum += a[y][i] * b[i][x];
    __syncthreads();  // Nobody overwrites them until all have finished reading.
  }
  g.store(row, col, sum);
}

template <int TILE>
Launch configure(Request r) {
  return {r.pick(kernel<float, TILE>, kernel<half, TILE>), r.tiles(TILE, TILE), TILE, TILE};
}

extern "C" Launch configure_shared(Request r) {
  return r.tile == 16 ? configure<16>(r) : configure<32>(r);
}

}  // namespace shared
