// topk. T is an unsigned integer as wide as the dtype, whose bits it holds. INFINITY_BITS is 0 for integers.
//
// A long row is not searched whole. It is cut into groups of neighbours, and one pass notes each group's best
// key. The k best elements all lie in the k best groups: an element of any other group is beaten by one element
// of each of those. Only they are read again, so the time hardly depends on the order of the data.

#define KEY_BITS (8 * (int)sizeof(T))

enum { INPUT, OUTPUT };  // the operands of `axes`
#define OPERANDS 2
#include "axes.h"

typedef struct {
  const T* x;
  T* values;
  int64_t* indices;
  int64_t rows, n, k, smallest;
  int64_t stride, step;        // between neighbours in a row of x, and of the results
  int64_t index_bits;          // n is below 2^index_bits
  int64_t group_bits, groups;  // a group has 2^group_bits elements; with no groups, rows are searched whole
  int64_t across;              // are neighbouring rows closer in memory than neighbours in a row?
  Axes axes;                   // the rows
  T* maxima;                   // [rows, groups], if a launch of its own finds them
} Topk;

typedef struct {
  const T* x;
  T* values;
  int64_t* indices;
} Row;

MG_INLINE Row mg_row(const Topk* a, int64_t row) {
  int64_t offsets[OPERANDS];
  mg_locate(&a->axes, 0, row, offsets);
  const Row found = {a->x + offsets[INPUT], a->values + offsets[OUTPUT], a->indices + offsets[OUTPUT]};
  return found;
}

// A number that is larger the earlier topk lists the element. All NaNs get one key, and so do both zeros.
MG_INLINE T mg_key(T bits, bool smallest) {
  const T sign = (T)1 << (KEY_BITS - 1), size = bits & ~sign, flip = -(T)smallest;
  if (!INFINITY_BITS) return bits ^ (IS_SIGNED ? sign : 0) ^ flip;
  const T key = bits & sign ? sign - size : sign + size;
  return (size > INFINITY_BITS ? (T)-1 : key) ^ flip;
}

MG_INLINE void mg_emit(const Topk* a, Row row, int64_t place, int64_t index) {
  row.indices[place * a->step] = index;
  row.values[place * a->step] = row.x[index * a->stride];
}
