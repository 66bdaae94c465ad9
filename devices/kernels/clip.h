// clip and clip_grad. X is the type of x, and T that of everything else; they differ when numbers turn
// integers into floats. T_read gives the type T_wide that values are compared in, and T_write goes back.

enum { OUT, INPUT, UPSTREAM, LOW, HIGH };  // the operands of `axes`
#define OPERANDS 5
#include "axes.h"

typedef struct {
  const T* at;  // or null, for a number
  union { T number; int64_t word; };
} Bound;

typedef struct {
  T* out;
  const X* x;
  const T* g;  // clip_grad only
  Bound low, high;
  Axes axes;
} Clip;

// NaN in any of the three gives NaN. Where the bounds cross, the upper one wins.
MG_INLINE T mg_clipped(X input, T low, T high) {
  T y = (T)input;
  y = (T_read(y) < T_read(low)) | (T_read(low) != T_read(low)) ? low : y;
  return (T_read(y) > T_read(high)) | (T_read(high) != T_read(high)) ? high : y;
}

MG_INLINE T mg_passed(T g, X input, T low, T high) {
  const T_wide x = T_read((T)input);
  return (x >= T_read(low)) & (x <= T_read(high)) ? g : 0;
}
