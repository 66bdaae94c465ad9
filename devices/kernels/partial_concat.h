// partial_concat and its gradient only move bytes. T is a run of bytes as long as alignment allows, and all
// sizes and strides here count those.

typedef struct {
  T* at;
  int64_t row_stride, column_stride;
} Matrix;

typedef struct {
  Matrix matrix;  // [rows, width]
  int64_t place;  // the column of `joined` at which its window starts
} Part;

// The parts travel inside the struct, so a CUDA graph holds its own copy of their addresses.
typedef struct {
  Matrix joined;  // [rows, any number of windows]
  int64_t rows, width, start, length, count;
  Part parts[MAX_PARTS];
} Concat;
