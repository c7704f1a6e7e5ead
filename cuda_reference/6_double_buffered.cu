// Rung 6: loads overlapped with arithmetic.
//
// Rung 5 asks for its tiles and then waits hundreds of cycles for them. But a load stalls a thread
// only when its result is first used. So ask for the next tiles, multiply the current ones, and
// only then write the new ones to a second buffer. The parts are rung 5's, in a different order.
#pragma once

#include "5_vectorized.cu"

namespace double_buffered {

using vectorized::BM, vectorized::BN, vectorized::BK;
using vectorized::Patch, vectorized::Share, vectorized::Tiles;
using vectorized::THREADS, vectorized::BLOCKS_PER_SM;

template <typename T>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) kernel(Gemm<T> g) {
  __shared__ Tiles tiles[2];
  const Position corner = tile_corner(g.n, BM, BN);
  Share<T> share(g, corner);
  Patch patch;

  share.load_next(g, g.k);
  int current = 0;
  for (int64_t k_left = g.k; k_left > 0; k_left -= BK, current ^= 1) {
    share.write(tiles[current]);
    // This has to come before the barrier. After it, the compiler saves registers by sinking the
    // loads below the arithmetic, and the overlap is gone. In the last step it loads nothing.
    share.load_next(g, k_left - BK);
    // One barrier a step is enough: a thread that runs ahead writes to the other buffer, which
    // everyone finished reading before they got here.
    __syncthreads();
    patch.accumulate(tiles[current]);
  }
  patch.store(g, corner);
}

extern "C" Launch configure_double_buffered(Request r) {
  return {r.pick(kernel<float>, kernel<half>), r.tiles(BM, BN), THREADS};
}

}  // namespace double_buffered
