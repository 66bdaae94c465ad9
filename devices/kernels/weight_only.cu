// A linear layer on quantized weights, for few rows of x. A warp takes one row of w and ROWS rows of x. Each lane reads
// RUN neighbouring bytes at a time and unpacks them in registers. Memory delivers each byte once; x stays in L1.

#include "weight_only.h"

MG_KERNEL weight_only_linear(MG_ARGUMENTS(WeightOnly) a) {
  const int64_t row = mg_thread() / 32, first = blockIdx.y * ROWS;
  if (row >= a.n) return;
  const int lane = threadIdx.x % 32, bytes = a.bytes;
  const int8_t* q = a.q + row * bytes;
  const float* scale = a.scale + row * a.groups;
  float sum[ROWS] = {};
#pragma unroll 4
  for (int j = lane * RUN; j < bytes; j += 32 * RUN) {
    const Pack<int8_t, RUN> run = *(const Pack<int8_t, RUN>*)(q + j);
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
      const int column = part * bytes + j;
      if (RUN == 1 && column >= a.k) break;  // the spare half of an odd row's last byte
      const float factor = GROUPED ? scale[(uint32_t)column / (uint32_t)a.group] : 1;
#pragma unroll
      for (int i = 0; i < ROWS; i++) {
        const Pack<float, RUN> x = *(const Pack<float, RUN>*)(a.x + min(first + i, a.m - 1) * a.k + column);
        float dot = 0;
#pragma unroll
        for (int e = 0; e < RUN; e++) dot = fmaf(LEVEL((int)run.at[e], part), x.at[e], dot);
        sum[i] = fmaf(dot, factor, sum[i]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < ROWS; i++) {
    for (int distance = 16; distance; distance /= 2) sum[i] += mg_exchange(sum[i], distance);
    if (lane == 0 && first + i < a.m)
      a.out[(first + i) * a.n + row] = sum[i] * (GROUPED ? 1 : *scale) + (a.bias ? a.bias[row] : 0);
  }
}
