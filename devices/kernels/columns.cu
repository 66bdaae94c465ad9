// The sum of each column of a contiguous matrix, as for a bias's gradient. A block takes a strip that is 32 bytes wide,
// the least that memory delivers, so that even a narrow matrix keeps many blocks busy in a single launch.
// A very tall one is cut into parts, whose sums a second launch adds up. Nothing is atomic, so the order is fixed.

struct Columns {
  const In* x;  // [rows, width]
  Out* out;     // [parts, width]
  int64_t rows, width, parts;
};

enum { WARP = 32, WARPS = 32, STRIP = 32 / sizeof(In), LANES = STRIP / VECTOR, ROWS = WARPS * WARP / LANES };

MG_LARGE_KERNEL sum_columns(MG_ARGUMENTS(Columns) a) {
  __shared__ In_wide totals[WARPS][STRIP];
  const int lane = threadIdx.x % LANES;
  const int64_t part = blockIdx.x % a.parts, left = blockIdx.x / a.parts * STRIP, column = left + lane * VECTOR;
  In_wide sums[VECTOR] = {};
  if (column < a.width) {
#pragma unroll 4
    for (int64_t row = part * ROWS + threadIdx.x / LANES; row < a.rows; row += a.parts * ROWS) {
      const Pack<In, VECTOR> piece = *(const Pack<In, VECTOR>*)(a.x + row * a.width + column);
      for (int v = 0; v < VECTOR; v++) sums[v] += In_read(piece.at[v]);
    }
  }
  for (int v = 0; v < VECTOR; v++) {
    for (int distance = WARP / 2; distance >= LANES; distance /= 2) sums[v] += mg_exchange(sums[v], distance);
    if (threadIdx.x % WARP < LANES) totals[threadIdx.x / WARP][lane * VECTOR + v] = sums[v];
  }
  __syncthreads();
  if (threadIdx.x >= STRIP || left + threadIdx.x >= a.width) return;
  In_wide total = 0;
  for (int warp = 0; warp < WARPS; warp++) total += totals[warp][threadIdx.x];
  a.out[part * a.width + left + threadIdx.x] = Out_write(total);
}
