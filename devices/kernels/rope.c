// rope and rope_grad on up to three tensors [outer, inner, heads, features]. Threads share the tokens. A token's
// sines and cosines are found once and serve all its heads, so each element is read once and written once.

#include "rope.h"

#define PAIRS 128  // handled at a time

// For a pair (a, b): y[a] = x[a] cos[0] + x[b] sin[0], and y[b] = x[b] cos[1] + x[a] sin[1].
typedef struct {
  T_wide cos[2][PAIRS], sin[2][PAIRS];
} Turn;

MG_INLINE void read_pairs(const Table* row, int64_t step, int64_t gap, int64_t count, T_wide* restrict a, T_wide* restrict b) {
  for (int64_t i = 0; i < count; i++) a[i] = Table_read(row[i * step]), b[i] = Table_read(row[i * step + gap]);
}

static void read_table(const Rope* a, const Rows* table, int64_t batch, int64_t position, int64_t first, int64_t count,
                       T_wide (*found)[PAIRS]) {
  const bool both = a->table_width == a->width;  // does each member of a pair have its own entry?
  const int64_t step = (both && a->adjacent ? 2 : 1) * table->strides[2];
  const int64_t gap = (!both ? 0 : a->adjacent ? 1 : a->width / 2) * table->strides[2];
  const Table* row = mg_table_row(table, batch, position) + first * step;
  if (step == 1) read_pairs(row, 1, gap, count, found[0], found[1]);
  else if (step == 2 && gap == 1) read_pairs(row, 2, 1, count, found[0], found[1]);
  else read_pairs(row, step, gap, count, found[0], found[1]);
}

static void find_turn(const Rope* a, int64_t batch, int64_t position, int64_t first, int64_t count, Turn* restrict turn) {
  if (a->table_width) {
    read_table(a, &a->sin, batch, position, first, count, turn->sin);
    read_table(a, &a->cos, batch, position, first, count, turn->cos);
  } else {
    for (int64_t i = 0; i < count; i++) {
      T_wide sine, cosine;
      mg_sincos_turns(position * a->turns[first + i], &sine, &cosine);
      turn->sin[0][i] = turn->sin[1][i] = sine;
      turn->cos[0][i] = turn->cos[1][i] = cosine;
    }
  }
  const bool backward = a->backward;  // the transpose: the two sines change places
  for (int64_t i = 0; i < count; i++) {
    const T_wide of_a = -turn->sin[0][i], of_b = turn->sin[1][i];
    turn->sin[0][i] = backward ? of_b : of_a;
    turn->sin[1][i] = backward ? of_a : of_b;
  }
}

// Pair i is the features i * step and i * step + gap.
MG_INLINE void rotate(const Turn* turn, int64_t count, const T* x, T* restrict y, int64_t stride, int64_t step, int64_t gap) {
#pragma omp simd
  for (int64_t i = 0; i < count; i++) {
    const T_wide a = T_read(x[i * step * stride]), b = T_read(x[(i * step + gap) * stride]);
    y[i * step] = T_write(a * turn->cos[0][i] + b * turn->sin[0][i]);
    y[i * step + gap] = T_write(b * turn->cos[1][i] + a * turn->sin[1][i]);
  }
}

int rope(const Rope* a, int thread, int threads) {
  const int64_t tokens = a->outer * a->inner, pairs = a->width / 2, step = a->adjacent ? 2 : 1;
  int fault = 0;
  Turn turn;
  for (int64_t token = mg_share(tokens, thread, threads), end = mg_share(tokens, thread + 1, threads); token < end; token++) {
    const int64_t outer = token / a->inner, inner = token % a->inner, batch = a->time_major ? inner : outer;
    const int64_t position = mg_position(a, batch, a->time_major ? outer : inner, &fault);
    for (int64_t first = 0; first < pairs || !first; first += PAIRS) {
      const int64_t count = mg_min(PAIRS, pairs - first);
      find_turn(a, batch, position, first, count, &turn);
      for (int which = 0; which < 3; which++)
        for (int64_t head = 0, heads = a->x[which].heads, stride = a->x[which].strides[3]; head < heads; head++) {
          const T* x = mg_head(&a->x[which], outer, inner, head);
          T* y = a->y[which] + (token * heads + head) * a->features;
          if (stride != 1) rotate(&turn, count, x + first * step * stride, y + first * step, stride, step, a->adjacent ? 1 : pairs);
          else if (a->adjacent) rotate(&turn, count, x + first * 2, y + first * 2, 1, 2, 1);
          else rotate(&turn, count, x + first, y + first, 1, 1, pairs);
          if (!first)
            for (int64_t i = a->width; i < a->features; i++) y[i] = x[i * stride];
        }
    }
  }
  return fault;
}

// The gradients of each token's table rows. Threads share the tokens, and read g and x once.
int rope_table_grad(const RopeTables* a, int thread, int threads) {
  const int64_t tokens = a->outer * a->inner, pairs = a->width / 2, step = a->adjacent ? 2 : 1, gap = a->adjacent ? 1 : pairs;
  for (int64_t token = mg_share(tokens, thread, threads), end = mg_share(tokens, thread + 1, threads); token < end; token++) {
    const int64_t outer = token / a->inner, inner = token % a->inner;
    T_wide *restrict d_sin = a->d_sin + token * a->width, *restrict d_cos = a->d_cos + token * a->width;
    for (int64_t i = 0; i < a->width; i++) d_sin[i] = d_cos[i] = 0;
    for (int which = 0; which < 3; which++)
      for (int64_t head = 0; head < a->x[which].heads; head++) {
        const T *g = mg_head(&a->g[which], outer, inner, head), *x = mg_head(&a->x[which], outer, inner, head);
        const int64_t g_stride = a->g[which].strides[3], x_stride = a->x[which].strides[3];
        for (int64_t i = 0; i < pairs * step; i += step) {
          const T_wide g_a = T_read(g[i * g_stride]), g_b = T_read(g[(i + gap) * g_stride]);
          const T_wide x_a = T_read(x[i * x_stride]), x_b = T_read(x[(i + gap) * x_stride]);
          d_sin[i] -= g_a * x_b, d_sin[i + gap] += g_b * x_a;
          d_cos[i] += g_a * x_a, d_cos[i + gap] += g_b * x_b;
        }
      }
  }
  return 0;
}
