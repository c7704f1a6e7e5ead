// Rung 2: tiles in shared memory.
//
// The threads of a block need the same rows of A and columns of B. So each loads one element of
// a TILE × TILE square of both into shared memory, where TILE threads use it. Global loads for
// each output fall from 2K to 2K / TILE.
#pragma once

#include "gemm.cuh"

namespace shared {

template <typename T, int TILE>
__global__ void __launch_bounds__(TILE * TILE) kernel(Gemm<T> g) {
  // Shared memory is the same hardware as the L1 cache, so reading it a word at a time would be
  // little faster than rung 1. With B transposed, both tiles run along K, and the compiler reads
  // four words at once. The padding keeps neighbouring rows from starting in the same bank.
  __shared__ __align__(16) float a[TILE][TILE + 4];
  __shared__ __align__(16) float b[TILE][TILE + 4];

  const int y = threadIdx.y, x = threadIdx.x;
  const Position corner = tile_corner(g.n, TILE, TILE);
  const Place mine(y * TILE + x, TILE);

  // A thread past the edge cannot leave early: the others need its loads and wait for it.
  float sum = 0;
  for (int64_t k0 = 0; k0 < g.k; k0 += TILE) {
    a[y][x] = g.load_a(corner.row + y, k0 + x);
    b[x][y] = g.load_b(k0 + y, corner.col + x);
    __syncthreads();  // Nobody reads the tiles until they are whole.

    for (int i = 0; i < TILE; ++i) sum += a[mine.row][i] * b[mine.col][i];
    __syncthreads();  // Nobody overwrites them until all have finished reading.
  }
  g.store(corner.row + mine.row, corner.col + mine.col, sum);
}

template <int TILE>
Launch configure(Request r) {
  return {r.pick(kernel<float, TILE>, kernel<half, TILE>), r.tiles(TILE, TILE), TILE, TILE};
}

extern "C" Launch configure_shared(Request r) {
  return r.tile == 16 ? configure<16>(r) : configure<32>(r);
}

}  // namespace shared
