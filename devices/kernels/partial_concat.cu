// partial_concat and its gradient, for parts [rows, width]. A thread takes one column of what is written, in ROWS
// rows, so it looks up its part once. Forward moves each window once. Backward reads g once and writes each
// element of a gradient once.

#include "partial_concat.h"

// Copies a band of rows of one column, or writes zeros if there is nothing to copy.
MG_INLINE void copy_band(T* to, int64_t to_stride, const T* from, int64_t from_stride, int64_t first, int64_t rows) {
  T held[ROWS] = {};
#pragma unroll
  for (int i = 0; i < ROWS; i++)
    if (from && first + i < rows) held[i] = from[(first + i) * from_stride];
#pragma unroll
  for (int i = 0; i < ROWS; i++)
    if (first + i < rows) to[(first + i) * to_stride] = held[i];
}

MG_KERNEL partial_concat(MG_ARGUMENTS(Concat) a) {
  const int64_t column = mg_thread() % a.length, task = mg_thread() / a.length, first = task / a.count * ROWS;
  const auto& part = a.parts[task % a.count];
  const T* from = part.matrix.at + (a.start + column) * part.matrix.column_stride;
  copy_band(a.joined.at + part.place + column, a.joined.row_stride, from, part.matrix.row_stride, first, a.rows);
}

MG_KERNEL partial_concat_grad(MG_ARGUMENTS(Concat) a) {
  const int64_t column = mg_thread() % a.width, task = mg_thread() / a.width, first = task / a.count * ROWS;
  const auto& part = a.parts[task % a.count];
  const bool inside = column >= a.start && column < a.start + a.length;
  const T* from = inside ? a.joined.at + (part.place + column - a.start) * a.joined.column_stride : nullptr;
  copy_band(part.matrix.at + column, part.matrix.row_stride, from, a.joined.row_stride, first, a.rows);
}
