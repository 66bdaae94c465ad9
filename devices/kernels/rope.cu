// rope and rope_grad on up to three tensors [outer, inner, heads, features]. Each element is read once and
// written once.
//
// A thread takes P pieces of V features, 16 bytes each, in a bundle of HEADS heads of one token. It starts all its
// loads, finds its sines and cosines while they are on their way, and uses those for every head. ADJACENT partners
// lie in one piece; with half pairing they lie at the same place in two. TABLE_ENTRIES is how many table entries a
// pair has: 0, 1 or 2.

#include "rope.h"
#include "pieces.cuh"

constexpr int V = 16 / sizeof(T), P = ADJACENT ? 1 : 2;

struct Arguments {
  Rope rope;
  int64_t threads, across, turning;  // threads in all; those across a head; those of them whose features turn
  int* fault;
};

struct Pieces {
  int64_t first[2], count[2];
};

MG_INLINE constexpr int partner(int i) { return ADJACENT ? i ^ 1 : (i + V) % (2 * V); }

MG_INLINE Pieces find_pieces(const Rope& a, int64_t place, int64_t turning) {
  if (place >= turning) {  // these are only copied
    const int64_t first = a.width + (place - turning) * P * V;
    return {{first, first + V}, {a.features - first, a.features - first - V}};
  }
  const int64_t first = place * V, span = a.width / P;
  return {{first, span + first}, {span - first, span - first}};
}

// Beside tables, q and k are marked as not worth caching. Otherwise they push the tables out before the next
// sequence of the batch needs them.
MG_INLINE Pack<T, V> load_once(const T* at, int64_t stride, int64_t count) {
  if (!ALIGNED || !TABLE_ENTRIES) return load<V>(at, stride, count);
  const uint4 bits = __ldcs((const uint4*)at);
  return *(const Pack<T, V>*)&bits;
}

MG_INLINE void store_once(T* at, int64_t count, const Pack<T, V>& pack) {
  if (!ALIGNED || !TABLE_ENTRIES) return store(at, count, pack);
  __stcs((uint4*)at, *(const uint4*)&pack);
}

MG_INLINE void read_table(const Rows& table, int64_t batch, int64_t position, const Pieces& pieces, T_wide* found) {
  constexpr int SHARING = ADJACENT && TABLE_ENTRIES == 1 ? 2 : 1;  // neighbours that have one entry
  const Table* row = mg_table_row(&table, batch, position);
#pragma unroll
  for (int p = 0; p < P; p++) {
    const int64_t first = pieces.first[TABLE_ENTRIES == 2 ? p : 0] / SHARING, stride = ALIGNED ? 1 : table.strides[2];
    const auto entries = load<V / SHARING>(row + first * stride, stride, pieces.count[0] / SHARING);
#pragma unroll
    for (int i = 0; i < V; i++) found[p * V + i] = Table_read(entries.at[i / SHARING]);
  }
}

MG_INLINE void find_angles(const Rope& a, int64_t position, const Pieces& pieces, T_wide* sines, T_wide* cosines) {
#pragma unroll
  for (int i = 0; i < P * V; i++) {
    if (partner(i) < i) continue;
    const int64_t feature = pieces.first[i / V] + i % V;
    const uint64_t turn = ALIGNED || i % V < pieces.count[i / V] ? a.turns[ADJACENT ? feature >> 1 : feature] : 0;
    mg_sincos_turns(position * turn, sines + i, cosines + i);
    sines[partner(i)] = sines[i], cosines[partner(i)] = cosines[i];
  }
}

MG_KERNEL rope(MG_ARGUMENTS(Arguments) launch) {
  const Rope& a = launch.rope;
  const int64_t thread = mg_thread();
  if (thread >= launch.threads) return;
  const int64_t q_bundles = mg_ceil_divide(a.x[0].heads, HEADS), k_bundles = mg_ceil_divide(a.x[1].heads, HEADS);
  const int64_t bundles = q_bundles + k_bundles + mg_ceil_divide(a.x[2].heads, HEADS);
  const int64_t place = thread % launch.across, bundle = thread / launch.across % bundles;
  const int64_t token = thread / launch.across / bundles, outer = token / a.inner, inner = token % a.inner;
  const int which = (bundle >= q_bundles) + (bundle >= q_bundles + k_bundles);
  const Heads& tensor = a.x[which];
  const int64_t head = (bundle - (which > 0) * q_bundles - (which > 1) * k_bundles) * HEADS;
  const int64_t stride = ALIGNED ? 1 : tensor.strides[3];
  const Pieces pieces = find_pieces(a, place, launch.turning);
  const int64_t batch = a.time_major ? inner : outer;
  const int64_t position = mg_position(&a, batch, a.time_major ? outer : inner, launch.fault);

  const T* from = mg_head(&tensor, outer, inner, head);
  T* to = a.y[which] + (token * tensor.heads + head) * a.features;
  const int heads = mg_min(HEADS, tensor.heads - head);
  if (place >= launch.turning) {
    for (int h = 0; h < heads; h++)
#pragma unroll
      for (int p = 0; p < P; p++) {
        const auto same = load<V>(from + h * tensor.strides[2] + pieces.first[p] * stride, stride, pieces.count[p]);
        store(to + h * a.features + pieces.first[p], pieces.count[p], same);
      }
    return;
  }

  // A short bundle loads its first head again. A branch here would make each load wait for the one before.
  Pack<T, V> x[HEADS][P];
#pragma unroll
  for (int h = 0; h < HEADS; h++)
#pragma unroll
    for (int p = 0; p < P; p++)
      x[h][p] = load_once(from + (h < heads ? h : 0) * tensor.strides[2] + pieces.first[p] * stride, stride, pieces.count[p]);

  T_wide sines[P * V], cosines[P * V];
  if (TABLE_ENTRIES) {
    read_table(a.sin, batch, position, pieces, sines);
    read_table(a.cos, batch, position, pieces, cosines);
  } else {
    find_angles(a, position, pieces, sines, cosines);
  }
#pragma unroll
  for (int i = 0; i < P * V; i++) {
    const int j = partner(i);
    if (j < i) continue;
    const T_wide sine_i = a.backward ? sines[j] : -sines[i], sine_j = a.backward ? -sines[i] : sines[j];
#pragma unroll
    for (int h = 0; h < HEADS; h++) {
      const T_wide x_i = T_read(x[h][i / V].at[i % V]), x_j = T_read(x[h][j / V].at[j % V]);
      x[h][i / V].at[i % V] = T_write(x_i * cosines[i] + x_j * sine_i);
      x[h][j / V].at[j % V] = T_write(x_j * cosines[j] + x_i * sine_j);
    }
  }
#pragma unroll
  for (int h = 0; h < HEADS; h++)
#pragma unroll
    for (int p = 0; p < P; p++)
      if (h < heads) store_once(to + h * a.features + pieces.first[p], pieces.count[p], x[h][p]);
}

// The gradients of each token's table rows. A thread takes one pair through all heads, so g and x are read once.
MG_KERNEL rope_table_grad(MG_ARGUMENTS(RopeTables) a) {
  const int64_t pairs = a.width / 2, token = mg_thread() / pairs, pair = mg_thread() % pairs;
  if (token >= a.outer * a.inner) return;
  const int64_t i = a.adjacent ? 2 * pair : pair, j = i + (a.adjacent ? 1 : pairs);
  const int64_t outer = token / a.inner, inner = token % a.inner;
  T_wide sin_i = 0, sin_j = 0, cos_i = 0, cos_j = 0;
  for (int which = 0; which < 3; which++)
#pragma unroll 4
    for (int64_t head = 0; head < a.x[which].heads; head++) {
      const T *g = mg_head(&a.g[which], outer, inner, head), *x = mg_head(&a.x[which], outer, inner, head);
      const T_wide g_i = T_read(g[i * a.g[which].strides[3]]), g_j = T_read(g[j * a.g[which].strides[3]]);
      const T_wide x_i = T_read(x[i * a.x[which].strides[3]]), x_j = T_read(x[j * a.x[which].strides[3]]);
      sin_i -= g_i * x_j, sin_j += g_j * x_i;
      cos_i += g_i * x_i, cos_j += g_j * x_j;
    }
  a.d_sin[token * a.width + i] = sin_i, a.d_sin[token * a.width + j] = sin_j;
  a.d_cos[token * a.width + i] = cos_i, a.d_cos[token * a.width + j] = cos_j;
}
