// Rung 5: 16-byte accesses, without bank conflicts.
//
// Every instruction that moves data takes an issue slot from a multiply-add, so each should move
// all that it can. And shared memory has 32 banks, each 4 bytes wide: threads that want different
// words of one bank take turns. Here the tiles are laid out so that none do. A thread's patch also
// doubles, for 128 multiply-adds from six reads of shared memory.
#pragma once

#include "gemm.cuh"

namespace vectorized {

constexpr int BM = 128, BN = 128, BK = 16;  // A block's tile, and its step along K.
constexpr int TM = 16, TN = 8;              // A thread's patch.
constexpr int THREADS = (BM / TM) * (BN / TN);
constexpr int BLOCKS_PER_SM = 2;  // With only 128 threads in each, a thread gets 255 registers.
constexpr int BANKS = 32;

// One step's worth of A and B in shared memory.
struct alignas(16) Tiles {
  // A is transposed, which makes a thread's TM values neighbours. The threads that write it hold
  // the same rows at k = 0, 4, 8 and 12, and a gap after every fourth k gives each its own banks.
  float a_words[BK / 4][4 * BM + BANKS / (BK / 4)];
  __device__ float& a(int row, int k) { return a_words[k / 4][k % 4 * BM + row]; }

  // Threads read B at every eighth column, so the fifth would be back in the banks of the first.
  // A gap of one vector after every 32 columns moves it to the free banks between.
  float b_words[BK][BN / BANKS][BANKS + 4];
  __device__ float& b(int k, int col) { return b_words[k][col / BANKS][col % BANKS]; }
};

// A thread's share of those tiles, in registers on its way from global to shared memory.
template <typename T>
struct Share {
  static constexpr int V = Vector<T>::SIZE;
  // With a vector for each thread, the block covers this many rows of a tile in one pass.
  static constexpr int A_ROWS = THREADS * V / BK, B_ROWS = THREADS * V / BN;
  const int a_row = threadIdx.x * V / BK, a_col = threadIdx.x * V % BK;
  const int b_row = threadIdx.x * V / BN, b_col = threadIdx.x * V % BN;
  Vector<T> a[BM / A_ROWS], b[BK / B_ROWS];

  // A 64-bit address takes several instructions to compute, so these are computed once and moved.
  const T *a_from, *b_from;
  const int64_t rows_left, cols_left;

  __device__ Share(const Gemm<T>& g, Position corner)
      : a_from(g.a + (corner.row + a_row) * g.k + a_col),
        b_from(g.b + b_row * g.n + corner.col + b_col),
        rows_left(g.m - corner.row - a_row),
        cols_left(g.n - corner.col - b_col) {}

  // Loads the next step, which starts `k_left` before the end of K.
  __device__ void load_next(const Gemm<T>& g, int64_t k_left) {
    const int depth = min(k_left, int64_t(BK));
#pragma unroll
    for (int i = 0; i < BM; i += A_ROWS) {
      a[i / A_ROWS] = {};
      if (i < rows_left && a_col < depth) a[i / A_ROWS].read(a_from + i * g.k);
    }
#pragma unroll
    for (int i = 0; i < BK; i += B_ROWS) {
      b[i / B_ROWS] = {};
      if (b_row + i < depth && cols_left > 0) b[i / B_ROWS].read(b_from + i * g.n);
    }
    a_from += BK;
    b_from += BK * g.n;
  }

  __device__ void write(Tiles& tiles) const {
#pragma unroll
    for (int i = 0; i < BM; i += A_ROWS) {
#pragma unroll
      for (int j = 0; j < V; ++j) tiles.a(a_row + i, a_col + j) = a[i / A_ROWS].at[j];
    }
#pragma unroll
    for (int i = 0; i < BK; i += B_ROWS) {
#pragma unroll
      for (int j = 0; j < V; j += 4) {
        const T* from = &b[i / B_ROWS].at[j];
        Vector<float>{from[0], from[1], from[2], from[3]}.write(&tiles.b(b_row + i, b_col) + j);
      }
    }
  }
};

// A thread's outputs.
struct Patch {
  const Place place{threadIdx.x, BN / TN};
  const int row = place.row * TM, col = place.col * TN;
  float sums[TM][TN] = {};

  __device__ void accumulate(Tiles& tiles) {
#pragma unroll
    for (int k = 0; k < BK; ++k) {
      Vector<float> a[TM / 4], b[TN / 4];
#pragma unroll
      for (int i = 0; i < TM / 4; ++i) a[i].read(&tiles.a(row, k) + 4 * i);
#pragma unroll
      for (int j = 0; j < TN / 4; ++j) b[j].read(&tiles.b(k, col) + 4 * j);
#pragma unroll
      for (int i = 0; i < TM; ++i) {
#pragma unroll
        for (int j = 0; j < TN; ++j) sums[i][j] += a[i / 4].at[i % 4] * b[j / 4].at[j % 4];
      }
    }
  }

  template <typename T>
  __device__ void store(const Gemm<T>& g, Position corner) const {
#pragma unroll
    for (int i = 0; i < TM; ++i) {
#pragma unroll
      for (int j = 0; j < TN; j += Vector<T>::SIZE) {
        g.store_vector(corner.row + row + i, corner.col + col + j, &sums[i][j]);
      }
    }
  }
};

template <typename T>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) kernel(Gemm<T> g) {
  __shared__ Tiles tiles;
  const Position corner = tile_corner(g.n, BM, BN);
  Share<T> share(g, corner);
  Patch patch;

  for (int64_t k_left = g.k; k_left > 0; k_left -= BK) {
    share.load_next(g, k_left);
    share.write(tiles);
    __syncthreads();
    patch.accumulate(tiles);
    __syncthreads();
  }
  patch.store(g, corner);
}

extern "C" Launch configure_vectorized(Request r) {
  return {r.pick(kernel<float>, kernel<half>), r.tiles(BM, BN), THREADS};
}

}  // namespace vectorized
