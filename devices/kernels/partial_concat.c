// partial_concat and its gradient, for parts [rows, width]. A task is one part in a band of rows, and threads share
// the tasks. Forward moves each window once. Backward reads g once and writes each element of a gradient once.

#include "partial_concat.h"

#define BAND 16

MG_INLINE void copy(T* restrict to, const T* from, int64_t stride, int64_t count) {
  if (stride == 1 && count * sizeof(T) >= 64) memcpy(to, from, count * sizeof(T));
  else for (int64_t i = 0; i < count; i++) to[i] = from[i * stride];
}

MG_INLINE int concat_share(bool gradient, const Concat* a, int thread, int threads) {
  const int64_t tasks = mg_ceil_divide(a->rows, BAND) * a->count, end = a->start + a->length;
  for (int64_t task = mg_share(tasks, thread, threads), last = mg_share(tasks, thread + 1, threads); task < last; task++) {
    const Matrix part = a->parts[task % a->count].matrix;
    T* window = a->joined.at + a->parts[task % a->count].place * a->joined.column_stride;
    for (int64_t row = task / a->count * BAND, stop = mg_min(row + BAND, a->rows); row < stop; row++) {
      T *own = part.at + row * part.row_stride, *joined = window + row * a->joined.row_stride;
      if (gradient) {
        memset(own, 0, a->start * sizeof(T));
        copy(own + a->start, joined, a->joined.column_stride, a->length);
        memset(own + end, 0, (a->width - end) * sizeof(T));
      } else {
        copy(joined, own + a->start * part.column_stride, part.column_stride, a->length);
      }
    }
  }
  return 0;
}

int partial_concat(const Concat* a, int thread, int threads) { return concat_share(false, a, thread, threads); }
int partial_concat_grad(const Concat* a, int thread, int threads) { return concat_share(true, a, thread, threads); }
