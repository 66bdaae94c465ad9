// A block takes one query. A team of TEAM lanes holds one key or value, 16 bytes in each lane, and the teams take the
// keys in turn, AT_ONCE each. A team keeps an online softmax of its own keys; in the end the block joins them through
// shared memory. Each key and value up to the position is read once for each query head, all but one time from L2.

#include "cached_attention.h"

enum { PIECE = 16 / sizeof(T), TEAMS = BLOCK / TEAM, AT_ONCE = 4 };
typedef Pack<T, PIECE> Piece;

MG_LARGE_KERNEL cached_attention(MG_ARGUMENTS(CachedAttention) a) {
  __shared__ float peaks[TEAMS], totals[TEAMS], sums[TEAMS][TEAM * PIECE];
  const Query query = query_of(&a, blockIdx.x);
  const int team = threadIdx.x / TEAM, start = threadIdx.x % TEAM * PIECE;
  const bool has_features = start < a.width;
  const Piece q = has_features ? *(const Piece*)(query.q + start) : Piece{};
  float sum[PIECE] = {}, peak = -3.4e38f, total = 0;
  for (int64_t first = 0; first < query.keys; first += TEAMS * AT_ONCE) {
    Piece k[AT_ONCE] = {}, v[AT_ONCE] = {};
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const int64_t key = first + i * TEAMS + team;
      if (key < query.keys && has_features)
        k[i] = *(const Piece*)(query.k + key * a.k.token + start), v[i] = *(const Piece*)(query.v + key * a.v.token + start);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      float score = 0;
#pragma unroll
      for (int e = 0; e < PIECE; e++) score = fmaf(T_read(q.at[e]), T_read(k[i].at[e]), score);
      for (int distance = TEAM / 2; distance; distance /= 2) score += mg_exchange(score, distance);
      score = first + i * TEAMS + team < query.keys ? score * (float)a.scale : -MG_INFINITY;
      const float higher = fmaxf(peak, score), shrink = expf(peak - higher), p = expf(score - higher);
      peak = higher, total = fmaf(total, shrink, p);
#pragma unroll
      for (int e = 0; e < PIECE; e++) sum[e] = fmaf(p, T_read(v[i].at[e]), sum[e] * shrink);
    }
  }

  const int busy = min((int64_t)TEAMS, query.keys);
  if (!start) peaks[team] = peak;
  __syncthreads();
  float highest = peak;
  for (int other = 0; other < busy; other++) highest = fmaxf(highest, peaks[other]);
  const float shrink = expf(peak - highest);
  if (!start) totals[team] = total * shrink;
#pragma unroll
  for (int e = 0; e < PIECE; e++) sums[team][start + e] = sum[e] * shrink;
  __syncthreads();
  if (threadIdx.x >= a.width) return;
  float feature = 0, whole = 0;
  for (int other = 0; other < busy; other++) feature += sums[other][threadIdx.x], whole += totals[other];
  a.out[blockIdx.x * a.width + threadIdx.x] = T_write(whole == 0 ? 0 : feature / whole);
}
