// What matmul and attention are made of: a product small enough to stay in registers, and a transpose. T is the type.
//
// The vectors are the compiler's own, so the same text serves AVX-512, AVX2, NEON and SSE.

#if defined(__AVX512F__)
enum { VECTOR_BYTES = 64, REGISTERS = 32 };
#elif defined(__AVX__)
enum { VECTOR_BYTES = 32, REGISTERS = 16 };
#elif defined(__aarch64__)
enum { VECTOR_BYTES = 16, REGISTERS = 32 };
#else
enum { VECTOR_BYTES = 16, REGISTERS = 16 };
#endif
enum { LANES = VECTOR_BYTES / sizeof(T), MAX_VECTORS = REGISTERS / 8, LINE = 64 / sizeof(T) };

#ifdef __clang__
#pragma clang fp contract(fast)
#else
// O3 would only compile longer, and early scheduling makes a tile's sums spill on ARM.
#pragma GCC optimize("O2", "no-schedule-insns", "fp-contract=fast")
#endif
#define UNROLLED _Pragma("GCC unroll 16")
#define EACH_SUM(i, height, v, vectors) \
  UNROLLED for (int i = 0; i < height; i++) UNROLLED for (int v = 0; v < vectors; v++)
#define ALIGNED __attribute__((aligned(64)))

typedef T Vector __attribute__((vector_size(VECTOR_BYTES)));
typedef T Unaligned __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T)), may_alias));
#define VECTOR(address) (*(Unaligned*)(address))

typedef struct {
  const T* at;
  int64_t row, column;  // strides
} Matrix;

MG_INLINE Matrix transposed(Matrix x) { return (Matrix){x.at, x.column, x.row}; }

// The part of x whose first element is x[i, j].
MG_INLINE Matrix from(Matrix x, int64_t i, int64_t j) {
  return (Matrix){x.at + i * x.row + j * x.column, x.row, x.column};
}

// sum[i] += a[i] b, for a column of `height` numbers and a row of `vectors` vectors. Both counts are constants, so
// the sums are registers, and height + vectors loads feed height * vectors multiply-adds.
MG_INLINE void add_outer_product(int height, int vectors, Vector sum[][MAX_VECTORS], Matrix a, const T* b) {
  UNROLLED for (int i = 0; i < height; i++) {
    const T factor = a.at[i * a.row];
    UNROLLED for (int v = 0; v < vectors; v++) sum[i][v] += factor * VECTOR(b + v * LANES);
  }
}

// a[first], b[first], a[first + 1], b[first + 1], ...
MG_INLINE Vector interleave(Vector a, Vector b, int first) {
#ifdef __clang__
  Vector mixed;
  UNROLLED for (int i = 0; i < LANES; i++) mixed[i] = (i % 2 ? b : a)[first + i / 2];
  return mixed;
#else
  __typeof__(_Generic(a[0], float: 0, double: 0LL)) __attribute__((vector_size(VECTOR_BYTES))) order = {0};
  UNROLLED for (int i = 0; i < LANES; i++) order[i] = i % 2 * LANES + first + i / 2;
  return __builtin_shuffle(a, b, order);
#endif
}

// A perfect shuffle rotates the bits of each element's position by one. log2(LANES) of them swap row and column.
static __attribute__((noinline)) void transpose_square(const T* x, int64_t x_row, T* to, int64_t to_row) {
  Vector rows[LANES], mixed[LANES];
  UNROLLED for (int i = 0; i < LANES; i++) rows[i] = VECTOR(x + i * x_row);
  UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
    UNROLLED for (int i = 0; i < LANES; i++)
      mixed[i] = interleave(rows[i / 2], rows[i / 2 + LANES / 2], i % 2 * LANES / 2);
    UNROLLED for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
  }
  UNROLLED for (int i = 0; i < LANES; i++) VECTOR(to + i * to_row) = rows[i];
}

// to = x[rows, columns]. Where a size is no multiple of LANES, the last step overlaps the one before it.
static __attribute__((noinline)) void copy(Matrix x, int64_t rows, int64_t columns, T* to, int64_t to_row) {
  if (x.column == 1 && columns >= LANES) {
    for (int64_t i = 0; i < rows; i++)
      for (int64_t j = 0; j < columns; j += LANES) {
        const int64_t left = mg_min(j, columns - LANES);
        VECTOR(to + i * to_row + left) = VECTOR(x.at + i * x.row + left);
      }
  } else if (x.row == 1 && rows >= LANES && columns >= LANES) {
    for (int64_t j = 0; j < columns; j += LANES)
      for (int64_t i = 0; i < rows; i += LANES) {
        const int64_t top = mg_min(i, rows - LANES), left = mg_min(j, columns - LANES);
        transpose_square(from(x, top, left).at, x.column, to + top * to_row + left, to_row);
      }
  } else {
    for (int64_t i = 0; i < rows; i++)
      for (int64_t j = 0; j < columns; j++) to[i * to_row + j] = *from(x, i, j).at;
  }
}
