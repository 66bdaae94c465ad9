// A linear layer on quantized weights. It follows matmul.c, and threads share the rows of w. Each byte is read once.
//
// For a few rows of x the time is that of reading w, which is unpacked in registers. For more, NR rows of w at a time
// are unpacked into the thread's scratch memory, which stays in the cache while matmul.c multiplies by it.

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

// One row of x times STREAMS rows of w.
MG_INLINE void quantized_dots(const WeightOnly* a, const float* x, const int64_t* rows, float* out) {
  Vector sum[STREAMS][PARTS];
  int64_t group[PARTS], left[PARTS];  // the group that each part is in, and its columns still to come
  EACH_SUM(s, STREAMS, part, PARTS) sum[s][part] = (Vector){0};
  UNROLLED for (int part = 0; part < PARTS; part++)
    group[part] = part * a->bytes / a->group, left[part] = a->group - part * a->bytes % a->group;
  for (int64_t j = 0; j < a->bytes; j += LANES) {
    UNROLLED for (int s = 0; s < STREAMS; s++) {
      const int8_t* bytes = a->q + rows[s] * a->bytes + j;
      __builtin_prefetch(bytes + AHEAD);
      const Integers wide = widened(bytes);
      UNROLLED for (int part = 0; part < PARTS; part++) {
        Vector w = __builtin_convertvector(LEVEL(wide, part), Vector);
        if (GROUPED) w *= a->scale[rows[s] * a->groups + group[part]];
        sum[s][part] += w * VECTOR(x + part * a->bytes + j);
      }
    }
    UNROLLED for (int part = 0; GROUPED && part < PARTS; part++)
      if (!(left[part] -= LANES)) group[part]++, left[part] = a->group;
  }
  UNROLLED for (int s = 0; s < STREAMS; s++) {
    const float dot = lane_sum(PARTS == 1 ? sum[s][0] : sum[s][0] + sum[s][PARTS - 1]);
    out[rows[s]] = (GROUPED ? dot : dot * a->scale[rows[s]]) + (a->bias ? a->bias[rows[s]] : 0);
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
    const int64_t start = part * a->bytes, count = smaller(a->bytes, a->k - start);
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
  const int64_t workers = smaller(threads, args->workers);
  if (thread >= workers) return 0;
  float* panel = args->panels + thread * NR * a->k;
  for (int64_t first = thread * NR; first < a->n; first += workers * NR) {
    const int64_t count = smaller(NR, a->n - first);
    for (int64_t i = 0; i < count; i++) unpack_row(a, first + i, panel + i * a->k);
    const Matrix x = {a->x, a->k, 1}, w = {panel, 1, a->k}, bias = {a->bias ? a->bias + first : 0, 0, 1};
    multiply((Product){x, w, bias, a->out + first, a->m, count, a->k, a->n}, 0, 1);
  }
  return 0;
}
