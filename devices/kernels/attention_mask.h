// How attention.c reads a mask, and the survey that tells it which keys it can skip.
//
// A first pass surveys each distinct mask once, however many heads and batches share it. For each block of queries it
// notes the rows' shifts, and cuts the keys into bands. A band is hidden from the whole block, or is changed by the
// mask, or neither. Their number is bounded, so the notes grow with the queries alone.

enum { BANDS = 12 * QUERIES, MIN_BAND = 16, STRETCH = 512 };
enum { VISIBLE = 1, CHANGED = 2 };
static const float FAR_BELOW = -0x1p26f;  // a key this far below its row's shift counts as hidden

typedef struct {
  float shift[QUERIES];
  uint8_t bands[BANDS];  // VISIBLE and CHANGED, or-ed over the band
} Survey;

// A band has 2 to this power keys.
MG_INLINE int band_bits(const Attention* a) {
  int bits = __builtin_ctz(MIN_BAND);
  while ((int64_t)BANDS << bits < a->keys) bits++;
  return bits;
}

#define READ_MASK(type, value)                                                                         \
  for (const type* at = (const type*)m->at + start; queries--; at += m->row, to += padded(count)) {    \
    int j = 0;                                                                                         \
    for (; m->column == 1 && j + LANES <= count; j += LANES)                                           \
      _Pragma("omp simd") for (int n = j; n < j + LANES; n++) to[n] = value(at[n]);                    \
    for (; j < count; j++) to[j] = value(at[j * m->column]);                                           \
  }
MG_INLINE float from_bool(uint8_t visible) { return mg_pick(visible, 0, -INFINITY); }

// What the mask adds to the scores of some `queries` of the block from `query` on, and `count` keys from `key` on.
// The rows of `to` are padded to whole vectors.
static __attribute__((noinline)) void read_mask(float* restrict to, const Mask* restrict m, const Block* b, int query,
                                                int queries, int64_t key, int count) {
  const int64_t start = b->batch * m->batch + b->head * m->head + (b->first + query) * m->row + key * m->column;
  if (m->kind == BOOL_MASK) READ_MASK(uint8_t, from_bool)
  if (m->kind == FLOAT16_MASK) READ_MASK(uint16_t, mg_unpack_float16)
  if (m->kind == BFLOAT16_MASK) READ_MASK(uint16_t, mg_unpack_bfloat16)
  if (m->kind == FLOAT32_MASK) READ_MASK(float, (float))
  if (m->kind == FLOAT64_MASK) READ_MASK(double, (float))
}

// The largest finite value that the mask has for the block's `query`, among the keys from `first` to `end`.
static float largest(const Mask* m, const Block* b, int query, int64_t first, int64_t end) {
  float values[STRETCH] ALIGNED, peak = -INFINITY;
  for (int64_t key = first; key < end; key += STRETCH) {
    const int count = mg_min(STRETCH, end - key);
    read_mask(values, m, b, query, 1, key, count);
#pragma omp simd reduction(max : peak)
    for (int j = 0; j < count; j++) {
      const float finite = mg_pick(values[j] < INFINITY, values[j], -INFINITY);
      peak = finite > peak ? finite : peak;
    }
  }
  return peak;
}

static void find_shifts(float* shift, const Attention* a, const Block* b) {
  float peak = -INFINITY;
  for (int64_t i = 0, key = 0; i < b->count; i++) {
    if (a->mask.row) peak = -INFINITY, key = 0;  // or else it is the same row again, of which `causal` leaves more
    const int64_t end = a->causal ? mg_min(a->keys, b->first + i + 1) : a->keys;
    peak = fmaxf(peak, largest(&a->mask, b, i, key, end)), key = end;
    shift[i] = peak == -INFINITY ? 0 : peak;
  }
}

static void survey(Survey* s, const Attention* a, const Block* b) {
  memset(s, 0, sizeof *s);
  if (a->mask.kind != BOOL_MASK) find_shifts(s->shift, a, b);
  const int bits = band_bits(a);
  for (int64_t key = 0; key < b->keys; key += STRETCH) {
    const int count = mg_min(STRETCH, b->keys - key);
    float values[STRETCH] ALIGNED;
    uint32_t flags[STRETCH] ALIGNED = {0};
    for (int i = 0; i < b->count; i++) {
      const float shift = s->shift[i];
      if (i > 0 && !a->mask.row && shift == s->shift[i - 1]) continue;
      read_mask(values, &a->mask, b, i, 1, key, count);
#pragma omp simd
      for (int j = 0; j < count; j++)
        flags[j] |= mg_pick_bits(values[j] - shift < FAR_BELOW, 0, VISIBLE) |
                    mg_pick_bits((values[j] != 0) | (shift != 0), CHANGED, 0);
    }
    for (int j = 0; j < count; j += MIN_BAND) {
      uint32_t any = 0;
      for (int n = 0; n < MIN_BAND; n++) any |= flags[j + n];
      s->bands[(key + j) >> bits] |= any;
    }
  }
}
