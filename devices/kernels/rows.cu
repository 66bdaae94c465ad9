// Picking, placing and adding rows by number. A thread handles one piece of those rows, so each kernel moves their
// bytes twice. A piece is a T in a sum, and otherwise a Unit: the widest type that every row is aligned for.

#include "rows.h"

struct Arguments : Rows {
  const int* fault;  // if `out` is state, which a step leaves alone once it has met a bad index
};

// Where this thread's piece lies in the table, or -1 if it has none.
template <typename Piece>
MG_INLINE int64_t place(const Rows& a) {
  const int64_t i = mg_thread(), width = a.row_bytes / sizeof(Piece);
  return i < a.id_count * width ? a.ids[i / width] * width + i % width : -1;
}

MG_KERNEL take_rows(MG_ARGUMENTS(Arguments) a) {
  mg_await_earlier_kernels();
  if (const int64_t at = place<Unit>(a); at >= 0) ((Unit*)a.out)[mg_thread()] = ((const Unit*)a.table)[at];
}

// `out` already holds the table.
MG_KERNEL put_rows(MG_ARGUMENTS(Arguments) a) {
  mg_await_earlier_kernels();
  if (a.fault && *a.fault) return;
  if (const int64_t at = place<Unit>(a); at >= 0) ((Unit*)a.out)[at] = ((const Unit*)a.rows)[mg_thread()];
}

// `out` already holds zeros or the table. The additions are atomic, so their order varies.
MG_KERNEL add_rows(MG_ARGUMENTS(Arguments) a) {
  mg_await_earlier_kernels();
  if (const int64_t at = place<T>(a); at >= 0) atomicAdd((T*)a.out + at, ((const T*)a.rows)[mg_thread()]);
}

// The same in a fixed order. `ids` are sorted, and ids[i] belongs to rows[order[i]]. The first of equal ids sums them.
MG_KERNEL add_rows_in_order(const T* rows, const int64_t* ids, const int64_t* order, T* out, int64_t count, int64_t width) {
  const int64_t first = mg_thread() / width, column = mg_thread() % width;
  if (first >= count || (first && ids[first - 1] == ids[first])) return;
  T sum = 0;
  for (int64_t i = first; i < count && ids[i] == ids[first]; i++) sum += rows[order[i] * width + column];
  out[ids[first] * width + column] = sum;
}
