// clip and clip_grad, on operands that broadcast and have any strides. Threads share the elements in the order
// of the result. clip reads x and writes the result once; clip_grad also reads g.

#include "clip.h"

// Called with constant strides, this becomes a vector loop.
MG_INLINE void run(bool gradient, int64_t count, T* restrict out, const X* x, const T* g, const T* low, const T* high,
                   int64_t x_stride, int64_t g_stride, int64_t low_stride, int64_t high_stride) {
  for (int64_t i = 0; i < count; i++) {
    const X input = x[i * x_stride];
    const T lower = low[i * low_stride], upper = high[i * high_stride];
    out[i] = gradient ? mg_passed(g[i * g_stride], input, lower, upper) : mg_clipped(input, lower, upper);
  }
}

MG_INLINE int clip_share(bool gradient, const Clip* a, int thread, int threads) {
  const T *lows = a->low.at ? a->low.at : &a->low.number, *highs = a->high.at ? a->high.at : &a->high.number;
  const int64_t length = a->axes.at[0].size, *s = a->axes.at[0].strides, *next = a->axes.at[1].strides;
  const bool dense = s[INPUT] == 1 && (!gradient || s[UPSTREAM] == 1);
  int64_t total = 1, at[OPERANDS];
  for (int axis = 0; axis < a->axes.rank; axis++) total *= a->axes.at[axis].size;
  int64_t first = mg_share(total, thread, threads), row = first / length, column = first % length, rows_left = 0;
  for (const int64_t end = mg_share(total, thread + 1, threads); first < end; row++, rows_left--, column = 0) {
    if (rows_left > 0) {
      for (int i = 0; i < OPERANDS; i++) at[i] += next[i];
    } else {
      mg_locate(&a->axes, 1, row, at);
      rows_left = a->axes.rank > 1 ? a->axes.at[1].size - row % a->axes.at[1].size : 1;
    }
    const int64_t count = mg_min(length - column, end - first);
    const X* x = a->x + at[INPUT] + column * s[INPUT];
    const T* g = gradient ? a->g + at[UPSTREAM] + column * s[UPSTREAM] : 0;
    const T *low = lows + at[LOW] + column * s[LOW], *high = highs + at[HIGH] + column * s[HIGH];
#define RUN(...) run(gradient, count, a->out + first, x, g, low, high, __VA_ARGS__)
    if (dense && !s[LOW] && !s[HIGH]) RUN(1, 1, 0, 0);
    else if (dense && s[LOW] == 1 && !s[HIGH]) RUN(1, 1, 1, 0);
    else if (dense && !s[LOW] && s[HIGH] == 1) RUN(1, 1, 0, 1);
    else if (dense && s[LOW] == 1 && s[HIGH] == 1) RUN(1, 1, 1, 1);
    else if (gradient && s[INPUT] == 1 && !s[UPSTREAM] && !s[LOW] && !s[HIGH]) RUN(1, 0, 0, 0);  // the gradient of a sum
    else RUN(s[INPUT], s[UPSTREAM], s[LOW], s[HIGH]);
    first += count;
  }
  return 0;
}

int clip(const Clip* a, int thread, int threads) { return clip_share(false, a, thread, threads); }
int clip_grad(const Clip* a, int thread, int threads) { return clip_share(true, a, thread, threads); }
