// rope, rope_grad and rope_table_grad. T is the type of q, k and v, and Table that of sin and cos. T_read and
// Table_read give T_wide, the type of the arithmetic, and T_write rounds from it.
//
// Tensors are [outer, inner, heads, features], where (outer, inner) is (B, S), or (S, B) under time_major.
// Results are contiguous.

typedef struct {
  const T* at;
  int64_t heads;  // 0 for a tensor that was not given
  int64_t strides[4];
} Heads;

typedef struct {
  const Table* at;
  int64_t strides[3];  // of [B, P, W]
} Rows;

// Position ids of any integer dtype. `bytes` is their width, and -1 for uint8.
typedef struct {
  const void* at;
  int64_t bytes;
} Ids;

MG_INLINE int64_t mg_read_id(Ids ids, int64_t offset) {
  if (ids.bytes == 8) return ((const int64_t*)ids.at)[offset];
  if (ids.bytes == 4) return ((const int32_t*)ids.at)[offset];
  return ids.bytes == 1 ? ((const int8_t*)ids.at)[offset] : ((const uint8_t*)ids.at)[offset];
}

typedef struct {
  Heads x[3];
  T* y[3];
  int64_t outer, inner, features, width;  // the first `width` features turn
  int64_t adjacent, time_major, backward;
  Rows sin, cos;
  int64_t table_width;    // width, half of it, or 0 without tables
  const uint64_t* turns;  // without tables: each pair's frequency, in 2^-64 turns
  Ids ids;                // may be null
  int64_t id_strides[2], id_limit;
} Rope;

typedef struct {
  Heads g[3], x[3];
  T_wide *d_sin, *d_cos;  // [outer, inner, width]
  int64_t outer, inner, width, adjacent;
} RopeTables;

MG_INLINE const T* mg_head(const Heads* x, int64_t outer, int64_t inner, int64_t head) {
  return x->at + outer * x->strides[0] + inner * x->strides[1] + head * x->strides[2];
}

MG_INLINE int64_t mg_position(const Rope* a, int64_t batch, int64_t step, int* fault) {
  if (!a->ids.at) return step;
  return mg_check_index(mg_read_id(a->ids, batch * a->id_strides[0] + step * a->id_strides[1]), 0, a->id_limit, fault);
}

MG_INLINE const Table* mg_table_row(const Rows* table, int64_t batch, int64_t position) {
  return table->at + batch * table->strides[0] + position * table->strides[1];
}

// The sine and cosine of `phase` / 2^64 turns. The top bits pick the nearest quarter turn, exactly. What is left
// is at most pi / 4, where the Taylor series below are good to 2e-9.
MG_INLINE void mg_sincos_turns(uint64_t phase, T_wide* sine, T_wide* cosine) {
  const uint32_t high = phase >> 32, quarter = (high + (1u << 29)) >> 30;
  const T_wide unit = 1.4629180792671596e-9;  // 2 pi / 2^32
  T_wide s, c;
  if (sizeof(T_wide) == 8) {
    const double r = (int64_t)(phase - ((uint64_t)quarter << 62)) * (unit / 4294967296.0);
    s = sin(r), c = cos(r);
  } else {
    const float r = (int32_t)(high - (quarter << 30)) * unit + (int32_t)((uint32_t)phase >> 8) * (unit / 16777216), z = r * r;
    s = mg_fma(mg_fma(mg_fma(mg_fma(1.0f / 362880, z, -1.0f / 5040), z, 1.0f / 120), z, -1.0f / 6), z * r, r);
    c = mg_fma(mg_fma(mg_fma(mg_fma(mg_fma(-1.0f / 3628800, z, 1.0f / 40320), z, -1.0f / 720), z, 1.0f / 24), z, -0.5f), z, 1.0f);
  }
  const T_wide along = quarter & 1 ? c : s, across = quarter & 1 ? -s : c;
  *sine = quarter & 2 ? -along : along;
  *cosine = quarter & 2 ? -across : across;
}
