// clip and clip_grad, on operands that broadcast and have any strides. A thread takes VECTOR neighbours along the
// innermost axis, 16 bytes. clip reads x and writes the result once; clip_grad also reads g.

#include "clip.h"
#include "pieces.cuh"

MG_INLINE Pack<T, VECTOR> load_bound(const Bound& bound, int64_t offset, int64_t stride, int64_t count) {
  if (TENSOR_BOUNDS && bound.at) return load<VECTOR>(bound.at + offset, stride, count);
  Pack<T, VECTOR> pack;
#pragma unroll
  for (int i = 0; i < VECTOR; i++) pack.at[i] = bound.number;
  return pack;
}

template <bool GRADIENT>
MG_INLINE void clip_piece(const Clip& a, int64_t total) {
  const int64_t thread = mg_thread(), length = a.axes.at[0].size, *strides = a.axes.at[0].strides;
  if (thread >= total) return;
  int64_t at[OPERANDS] = {}, column = thread * VECTOR;
  if (a.axes.rank > 1) {
    const int64_t pieces = (length + VECTOR - 1) / VECTOR, row = thread / pieces;
    mg_locate(&a.axes, 1, row, at);
    column -= row * pieces * VECTOR;
  }
  for (int i = 0; i < OPERANDS; i++) at[i] += ALIGNED ? column : column * strides[i];

  const int64_t count = length - column;
  const Pack<X, VECTOR> x = load<VECTOR>(a.x + at[INPUT], strides[INPUT], count);
  Pack<T, VECTOR> y;
  if (GRADIENT) y = load<VECTOR>(a.g + at[UPSTREAM], strides[UPSTREAM], count);
  const Pack<T, VECTOR> low = load_bound(a.low, at[LOW], strides[LOW], count);
  const Pack<T, VECTOR> high = load_bound(a.high, at[HIGH], strides[HIGH], count);
#pragma unroll
  for (int i = 0; i < VECTOR; i++)
    y.at[i] = GRADIENT ? mg_passed(y.at[i], x.at[i], low.at[i], high.at[i]) : mg_clipped(x.at[i], low.at[i], high.at[i]);
  store(a.out + at[OUT], count, y);
}

struct Arguments {
  Clip clip;
  int64_t threads;
};

MG_KERNEL clip(MG_ARGUMENTS(Arguments) a) { clip_piece<false>(a.clip, a.threads); }
MG_KERNEL clip_grad(MG_ARGUMENTS(Arguments) a) { clip_piece<true>(a.clip, a.threads); }
