// Threads share the queries. Each goes through its keys KEYS at a time, with the online softmax of attention.c, and
// reads each key and value once. The heads that share them come one after another, and find them in the cache.
// WIDTH, the head size, is a constant, so that the query and the sums stay in registers.

#include "cached_attention.h"

enum { KEYS = 64, AHEAD = 8 };
#define EACH_FEATURE(d) for (int d = 0; d < WIDTH; d++)

MG_INLINE void fetch(const T* row) {
  for (int d = 0; d < WIDTH; d += 64 / sizeof(T)) __builtin_prefetch(row + d);
}

MG_INLINE float dot(const float* q, const T* k) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  EACH_FEATURE(d) sum += q[d] * T_read(k[d]);
  return sum;
}

static void attend(const CachedAttention* a, Query query, T* out) {
  float q[WIDTH], sum[WIDTH] = {0}, p[KEYS], peak = -__FLT_MAX__, total = 0;
  EACH_FEATURE(d) q[d] = T_read(query.q[d]) * (float)a->scale;
  for (int64_t first = 0; first < query.keys; first += KEYS) {
    const int count = query.keys - first < KEYS ? query.keys - first : KEYS;
    const float old_peak = peak;
    for (int j = 0; j < count; j++) {
      fetch(query.k + (first + j + AHEAD) * a->k.token), fetch(query.v + (first + j) * a->v.token);
      p[j] = dot(q, query.k + (first + j) * a->k.token);
      peak = p[j] > peak ? p[j] : peak;
    }
    for (int j = 0; j < count; j++) p[j] = mg_expf(mg_pick(p[j] - peak < -64.0f, -INFINITY, p[j] - peak));
    const float shrink = mg_expf(old_peak - peak);
    total *= shrink;
    EACH_FEATURE(d) sum[d] *= shrink;
    for (int j = 0; j < count; j++) {
      const T* v = query.v + (first + j) * a->v.token;
      total += p[j];
      EACH_FEATURE(d) sum[d] = mg_fma(p[j], T_read(v[d]), sum[d]);
    }
  }
  const float share = total == 0 ? 0 : 1 / total;
  EACH_FEATURE(d) out[d] = T_write(sum[d] * share);
}

int cached_attention(const CachedAttention* a, int thread, int threads) {
  const int64_t count = a->batches * a->queries * a->heads;
  for (int64_t i = mg_share(count, thread, threads); i < mg_share(count, thread + 1, threads); i++)
    attend(a, query_of(a, i), a->out + i * WIDTH);
  return 0;
}
