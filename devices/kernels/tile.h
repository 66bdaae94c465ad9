// What matmul and attention are made of: a product small enough to stay in registers, and a transpose.
//
// T is the operands' type in memory, and Real that of the arithmetic. They differ if BFLOAT16 or FLOAT16 is set.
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
typedef T_wide Real;
enum { LANES = VECTOR_BYTES / sizeof(Real), MAX_VECTORS = REGISTERS / 8, LINE = 64 / sizeof(Real) };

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

// ---- Vectors and matrices ----

typedef Real Vector __attribute__((vector_size(VECTOR_BYTES)));
typedef Real Unaligned __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(Real)), may_alias));
#define VECTOR(address) (*(Unaligned*)(address))

typedef struct {
  const Real* at;
  int64_t row, column;  // strides
} Matrix;

#if BFLOAT16 || FLOAT16
typedef struct {
  const T* at;
  int64_t row, column;
} Operand;

typedef uint32_t Words __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t Halves __attribute__((vector_size(VECTOR_BYTES / 2), aligned(2), may_alias));

// GCC converts in several steps unless it is told the instruction.
MG_INLINE Vector read_vector(const T* x) {
  Vector wide;
#if FLOAT16 && defined(__F16C__)
  __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "m"(*(const Halves*)x));
#elif BFLOAT16 && defined(__AVX2__)
  __asm__("vpmovzxwd %1, %0\n vpslld $16, %0, %0" : "=v"(wide) : "m"(*(const Halves*)x));
#else
  _Pragma("omp simd") for (int i = 0; i < LANES; i++) wide[i] = T_read(x[i]);
#endif
  return wide;
}

MG_INLINE void write_vector(T* to, Vector x) {
#if FLOAT16 && defined(__F16C__)
  __asm__("vcvtps2ph $0, %1, %0" : "=m"(*(Halves*)to) : "v"(x));
#elif BFLOAT16
#if defined(__AVX512F__) && defined(__AVX512BF16__)
  uint16_t subnormals;  // which the instruction would flush to zero
  __asm__("vfpclassps $0x20, %1, %0" : "=k"(subnormals) : "v"(x));
  if (__builtin_expect(!subnormals, true)) {
    __asm__("vcvtneps2bf16 %1, %0" : "=v"(*(Halves*)to) : "v"(x));
    return;
  }
#endif
  const Words bits = (Words)x, is_nan = (Words)(x != x);  // as in mg_round_bfloat16
  const Words rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  *(Halves*)to = __builtin_convertvector((rounded & ~is_nan) | (is_nan & 0x7FC0), Halves);
#else
  _Pragma("omp simd") for (int i = 0; i < LANES; i++) to[i] = T_write(x[i]);
#endif
}
#else
typedef Matrix Operand;
MG_INLINE Vector read_vector(const T* x) { return VECTOR(x); }
MG_INLINE void write_vector(T* to, Vector x) { VECTOR(to) = x; }
#endif

// These take a Matrix or an Operand. `from` gives the part of x whose first element is x[i, j].
#define transposed(x) ((__typeof__(x)){(x).at, (x).column, (x).row})
#define from(x, i, j) ((__typeof__(x)){(x).at + (i) * (x).row + (j) * (x).column, (x).row, (x).column})

// ---- Products ----

// sum[i] += a[i] b, for a column of `height` numbers and a row of `vectors` vectors. Both counts are constants, so
// the sums are registers, and height + vectors loads feed height * vectors multiply-adds.
MG_INLINE void add_outer_product(int height, int vectors, Vector sum[][MAX_VECTORS], Matrix a, const Real* b) {
  UNROLLED for (int i = 0; i < height; i++) {
    const Real factor = a.at[i * a.row];
    UNROLLED for (int v = 0; v < vectors; v++) sum[i][v] += factor * VECTOR(b + v * LANES);
  }
}

enum { HEIGHT = REGISTERS / 4 };

// The part of `multiply_small` that fits in the registers. Its first rows may be `done` already.
MG_INLINE void multiply_in_registers(int height, int vectors, Matrix a, Matrix b, int64_t depth, Real* c, bool adds,
                                     int done) {
  Vector sum[HEIGHT][MAX_VECTORS];
  EACH_SUM(i, height, v, vectors) sum[i][v] = (Vector){0};
  do add_outer_product(height, vectors, sum, a, b.at);
  while (a.at += a.column, b.at += b.row, --depth);
  if (adds) EACH_SUM(i, height, v, vectors) sum[i][v] += VECTOR(c + i * b.row + v * LANES);
  EACH_SUM(i, height, v, vectors) if (i >= done) VECTOR(c + i * b.row + v * LANES) = sum[i][v];
}

// c[rows, columns] = a[rows, depth] b[depth, columns], plus c if it `adds`. b and c are contiguous, in whole vectors.
static __attribute__((noinline)) void multiply_small(Real* c, bool adds, Matrix a, const Real* b, int64_t rows,
                                                     int64_t depth, int64_t columns) {
  for (int64_t i = 0; i < rows; i += rows < HEIGHT ? 1 : HEIGHT) {
    const int64_t top = rows < HEIGHT ? i : mg_min(i, rows - HEIGHT);
    for (int64_t j = 0; j < columns; j += LANES) {
      const Matrix left = from(a, top, 0), right = {b + j, columns, 1};
      Real* to = c + top * columns + j;
      if (rows < HEIGHT) multiply_in_registers(1, 1, left, right, depth, to, adds, 0);
      else if (j + LANES == columns) multiply_in_registers(HEIGHT, 1, left, right, depth, to, adds, i - top);
      else multiply_in_registers(HEIGHT, 2, left, right, depth, to, adds, i - top), j += LANES;
    }
  }
}

// ---- Copies ----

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
MG_INLINE void store_transposed(Vector* rows, Real* to, int64_t to_row) {
  Vector mixed[LANES];
  UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
    UNROLLED for (int i = 0; i < LANES; i++)
      mixed[i] = interleave(rows[i / 2], rows[i / 2 + LANES / 2], i % 2 * LANES / 2);
    UNROLLED for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
  }
  UNROLLED for (int i = 0; i < LANES; i++) VECTOR(to + i * to_row) = rows[i];
}

static __attribute__((noinline)) void transpose_square(const T* x, int64_t x_row, Real* to, int64_t to_row) {
  Vector rows[LANES];
  UNROLLED for (int i = 0; i < LANES; i++) rows[i] = read_vector(x + i * x_row);
  store_transposed(rows, to, to_row);
}

// to = x[rows, columns], widened. Where a size is no multiple of LANES, the last step overlaps the one before it.
static __attribute__((noinline)) void copy(Operand x, int64_t rows, int64_t columns, Real* to, int64_t to_row) {
  if (x.column == 1 && columns >= LANES) {
    for (int64_t i = 0; i < rows; i++)
      for (int64_t j = 0; j < columns; j += LANES) {
        const int64_t left = mg_min(j, columns - LANES);
        VECTOR(to + i * to_row + left) = read_vector(x.at + i * x.row + left);
      }
  } else if (x.row == 1 && rows >= LANES && columns >= LANES) {
    for (int64_t j = 0; j < columns; j += LANES)
      for (int64_t i = 0; i < rows; i += LANES) {
        const int64_t top = mg_min(i, rows - LANES), left = mg_min(j, columns - LANES);
        transpose_square(from(x, top, left).at, x.column, to + top * to_row + left, to_row);
      }
  } else {
    for (int64_t i = 0; i < rows; i++)
      for (int64_t j = 0; j < columns; j++) to[i * to_row + j] = T_read(*from(x, i, j).at);
  }
}
