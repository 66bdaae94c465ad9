// A linear layer on quantized weights. It follows matmul.c, and threads share the rows of w. Each byte is read once.
//
// For a few rows of x the time is that of reading w, which is unpacked in registers. For more, NR rows of w at a time
// are unpacked into the thread's scratch memory, which stays in the cache while matmul.c multiplies by it.

#include "matmul.c"
#include "weight_only.h"

typedef struct {
  WeightOnly a;
  float* panels;  // [workers, NR, k]
  int64_t workers;
} Arguments;

typedef int32_t Integers __attribute__((vector_size(VECTOR_BYTES)));

// GCC widens bytes in several steps unless it is told the instruction.
MG_INLINE Integers widened(const int8_t* bytes) {
#if defined(__x86_64__) && defined(__AVX2__)
  Integers wide;
  __asm__("vpmovsxbd %1, %0" : "=v"(wide) : "m"(*(const int8_t(*)[LANES])bytes));
  return wide;
#else
  typedef int8_t Bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
  return __builtin_convertvector(*(const Bytes*)bytes, Integers);
#endif
}

// One part of the bytes, times `scale`. Where a vector has 16 lanes it can hold every 4-bit weight, and pick from them.
MG_INLINE Vector weights(Integers bytes, int part, float scale) {
#if BITS == 4 && defined(__AVX512F__) && !defined(__clang__)
  const Vector levels = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
  return __builtin_shuffle(levels * scale, bytes >> 4 * part);
#else
  return __builtin_convertvector(LEVEL(bytes, part), Vector) * scale;
#endif
}

// One row of x times STREAMS rows of w, in runs of RUN bytes, each of which has one scale for each part. GROUP is
// a->group as a constant, which spares a division.
MG_INLINE void quantized_dots(const WeightOnly* a, const float* x, const int64_t* rows, float* out) {
  Vector sum[STREAMS][PARTS];
  const int8_t* bytes[STREAMS];
  const float* scales[STREAMS];
  EACH_SUM(s, STREAMS, part, PARTS) sum[s][part] = (Vector){0};
  UNROLLED for (int s = 0; s < STREAMS; s++) {
    bytes[s] = a->q + rows[s] * a->bytes, scales[s] = a->scale + rows[s] * a->groups;
    for (int64_t i = 0; GROUPED && i < a->groups; i += LINE) __builtin_prefetch(scales[s] + 2 * a->groups + i);
  }
  for (uint64_t j = 0; j < a->bytes; j += RUN)
    UNROLLED for (int s = 0; s < STREAMS; s++) {
      __builtin_prefetch(bytes[s] + j + AHEAD);
      UNROLLED for (int v = 0; v < RUN; v += LANES) {
        const Integers wide = widened(bytes[s] + j + v);
        UNROLLED for (int part = 0; part < PARTS; part++) {
          const uint64_t column = part * a->bytes + j;
          sum[s][part] += weights(wide, part, GROUPED ? scales[s][column / GROUP] : 1) * VECTOR(x + column + v);
        }
      }
    }
  UNROLLED for (int s = 0; s < STREAMS; s++) {
    const float dot = lane_sum(PARTS == 1 ? sum[s][0] : sum[s][0] + sum[s][PARTS - 1]);
    out[rows[s]] = (GROUPED ? dot : dot * *scales[s]) + (a->bias ? a->bias[rows[s]] : 0);
  }
}

int weight_only_dots(const Arguments* args, int thread, int threads) {
  const WeightOnly a = args->a;
  const int64_t first = mg_share(a.n, thread, threads), end = mg_share(a.n, thread + 1, threads);
  int64_t rows[STREAMS];
  for (int64_t step = 0; next_rows(rows, first, end, step); step++)
    for (int64_t i = 0; i < a.m; i++) quantized_dots(&a, a.x + i * a.k, rows, a.out + i * a.n);
  return 0;
}

static void unpack_row(const WeightOnly* a, int64_t row, float* restrict to) {
  const int8_t* restrict bytes = a->q + row * a->bytes;
  UNROLLED for (int part = 0; part < PARTS; part++) {
    const int64_t start = part * a->bytes, count = mg_min(a->bytes, a->k - start);
#pragma omp simd
    for (int64_t j = 0; j < count; j++) to[start + j] = LEVEL((int32_t)bytes[j], part);
  }
  for (int64_t group = 0; group < a->groups; group++, to += a->group) {
    const float scale = a->scale[row * a->groups + group];
#pragma omp simd
    for (int64_t j = 0; j < a->group; j++) to[j] *= scale;
  }
}

int weight_only_panels(const Arguments* args, int thread, int threads) {
  const WeightOnly* a = &args->a;
  const int64_t workers = mg_min(threads, args->workers);
  if (thread >= workers) return 0;
  float* panel = args->panels + thread * NR * a->k;
  for (int64_t first = thread * NR; first < a->n; first += workers * NR) {
    const int64_t count = mg_min(NR, a->n - first);
    for (int64_t i = 0; i < count; i++) unpack_row(a, first + i, panel + i * a->k);
    const Matrix x = {a->x, a->k, 1}, w = {panel, 1, a->k}, bias = {a->bias ? a->bias + first : 0, 0, 1};
    multiply((Product){x, w, bias, a->out + first, a->m, count, a->k, a->n}, 0, 1);
  }
  return 0;
}
