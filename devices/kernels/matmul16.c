// The products of matmul.h in bfloat16 and float16. They add up in float32, and are rounded once.
//
// A thread works through its rectangle of c in blocks, whose sums stay in L2. For each slab of K it packs the block's
// columns of b, in panels of SIDE. Then it packs SIDE rows of a at a time, and multiplies that strip by each panel.
//
// Packing widens the numbers to float32, unless the processor has AMX, which multiplies bfloat16 as it is.

enum { SIDE = 32 };  // of a tile of c
#define ROW_UNIT SIDE
#define COLUMN_UNIT SIDE
#define BAND (12 * SIDE)  // b is packed again for each
#include "matmul.h"

enum { PANELS = 16, STRIPS = 12, SLAB = 256, AMX_SLAB = 2 * SLAB };  // the two slabs are as many bytes

typedef struct {
  Operand x;  // SIDE rows or fewer, of a or of bᵀ
  int64_t rows;
  bool has_subnormals;
  float packed[SIDE * SLAB] ALIGNED;
} Lines;

// ---- AMX ----

#if BFLOAT16 && defined(__AMX_BF16__) && defined(__AVX512BW__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>

// AMX has eight registers of 16 x 16 words. A word holds a sum, or two bfloat16 that are neighbours along K.
enum { DEPTH = 2 * LANES, SQUARE = LANES * LANES };
typedef uint16_t Pairs __attribute__((vector_size(64)));

// Linux lets a process use the registers only once it has asked, since they make a signal's frame larger.
static bool start_amx(void) {
  enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  static _Thread_local int permitted;
  if (!permitted) permitted = syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) ? -1 : 1;
  static const struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } shapes = {1, {0}, {[0 ... 7] = 64}, {[0 ... 7] = 16}};
  if (permitted > 0) __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
  return permitted > 0;
}

static void stop_amx(void) { __asm__ volatile("tilerelease"); }

// One register's worth of x [rows, depth], filled up with zeros. A register's row is a row of x, or, for b, a pair of
// its columns. This returns true if it has met a subnormal number.
static __attribute__((noinline)) bool pack_square(Operand x, int64_t rows, int64_t depth, bool is_b, float* to) {
  T edge[LANES][DEPTH];
  if (rows < LANES || depth < DEPTH || (x.row != 1 && x.column != 1)) {
    memset(edge, 0, sizeof edge);
    for (int64_t i = 0; i < mg_min(rows, LANES); i++)
      if (x.column == 1 && depth >= DEPTH) memcpy(edge[i], from(x, i, 0).at, sizeof edge[i]);
      else for (int64_t k = 0; k < mg_min(depth, DEPTH); k++) edge[i][k] = *from(x, i, k).at;
    x = (Operand){*edge, DEPTH, 1};
  }
  Vector words[LANES];
  if (x.column == 1) {
    UNROLLED for (int i = 0; i < LANES; i++) memcpy(&words[i], from(x, i, 0).at, sizeof(Vector));
  } else {
    UNROLLED for (int i = 0; i < LANES; i++)
      words[i] = (Vector)((Words)read_vector(from(x, 0, 2 * i).at) >> 16 | (Words)read_vector(from(x, 0, 2 * i + 1).at));
  }
  Pairs least = ~(Pairs){0};  // of the magnitudes less one, so that zero counts as the largest
  UNROLLED for (int i = 0; i < LANES; i++)
    __asm__("vpminuw %1, %0, %0" : "+v"(least) : "v"(((Pairs)words[i] & 0x7FFF) - 1));
  if (is_b == (x.column == 1)) store_transposed(words, to, LANES);
  else UNROLLED for (int i = 0; i < LANES; i++) VECTOR(to + i * LANES) = words[i];
  const Pairs are_subnormal = (Pairs)(least < 0x7F), none = {0};
  return memcmp(&are_subnormal, &none, sizeof none);
}

// The squares are read in the order in which they lie in memory.
static void pack_pairs(Lines* lines, int count, int64_t depth, bool is_b) {
  const int64_t steps = mg_ceil_divide(depth, DEPTH), halves = 2 * count;
  const bool along_k = lines->x.column == 1;
  for (int64_t outer = 0; outer < (along_k ? halves : steps); outer++)
    for (int64_t inner = 0; inner < (along_k ? steps : halves); inner++) {
      const int64_t half = along_k ? outer : inner, step = along_k ? inner : outer, top = half % 2 * LANES;
      Lines* l = lines + half / 2;
      float* to = l->packed + (2 * step + half % 2) * SQUARE;
      l->has_subnormals |= pack_square(from(l->x, top, step * DEPTH), l->rows - top, depth - step * DEPTH, is_b, to);
    }
}

#define LOAD(n, at, row) __asm__ volatile("tileloadd (%0,%1,4), %%tmm" #n : : "r"(at), "r"((int64_t)row) : "memory")
#define STREAM(n, at) __asm__ volatile("tileloaddt1 (%0,%1,4), %%tmm" #n : : "r"(at), "r"((int64_t)LANES) : "memory")
#define STORE(n, at, row) __asm__ volatile("tilestored %%tmm" #n ", (%0,%1,4)" : : "r"(at), "r"((int64_t)row) : "memory")
#define ADD_PRODUCT(sum, a, b) __asm__ volatile("tdpbf16ps %tmm" #b ", %tmm" #a ", %tmm" #sum)

// Registers 0 to 3 hold the quarters of the tile. The strip stays in L1, while the panel streams past from L2.
static void multiply_pairs(float* sums, bool adds, const float* a, const float* b, int64_t depth) {
  float* lower = sums + LANES * SIDE;
  if (adds) {
    LOAD(0, sums, SIDE); LOAD(1, sums + LANES, SIDE); LOAD(2, lower, SIDE); LOAD(3, lower + LANES, SIDE);
  } else {
    __asm__ volatile("tilezero %tmm0\n tilezero %tmm1\n tilezero %tmm2\n tilezero %tmm3");
  }
  for (; depth > 0; depth -= DEPTH, a += 2 * SQUARE, b += 2 * SQUARE) {
    LOAD(4, a, LANES); STREAM(6, b); ADD_PRODUCT(0, 4, 6);
    STREAM(7, b + SQUARE); ADD_PRODUCT(1, 4, 7);
    LOAD(5, a + SQUARE, LANES); ADD_PRODUCT(2, 5, 6); ADD_PRODUCT(3, 5, 7);
  }
  STORE(0, sums, SIDE); STORE(1, sums + LANES, SIDE); STORE(2, lower, SIDE); STORE(3, lower + LANES, SIDE);
}
#else
static bool start_amx(void) { return false; }
#define stop_amx()
#define pack_pairs(...) (void)0
#define multiply_pairs(...) (void)0
#endif

// ---- Any processor ----

// A strip is widened to [rows, depth], and a panel to [depth, SIDE].
static void widen(const Lines* l, int64_t depth, bool is_b, float* to) {
  if (is_b && l->rows < SIDE) memset(to, 0, depth * SIDE * sizeof(float));
  if (is_b) copy(transposed(l->x), depth, l->rows, to, SIDE);
  else copy(l->x, l->rows, depth, to, depth);
}

// Deals the rows of x to `lines`, and packs them.
static void pack(Lines* lines, Operand x, int64_t rows, int64_t depth, bool is_b, bool amx) {
  const int count = mg_ceil_divide(rows, SIDE);
  for (int n = 0; n < count; n++) {
    lines[n].x = from(x, n * SIDE, 0), lines[n].rows = mg_min(SIDE, rows - n * SIDE), lines[n].has_subnormals = false;
    if (!amx) widen(lines + n, depth, is_b, lines[n].packed);
  }
  if (amx) pack_pairs(lines, count, depth, is_b);
}

// sums[SIDE, SIDE] = strip panel, plus the sums so far if it `adds`.
static void multiply_tile(float* sums, bool adds, const Lines* strip, const Lines* panel, int64_t depth, bool amx) {
  if (!amx) {
    multiply_small(sums, adds, (Matrix){strip->packed, depth, 1}, panel->packed, strip->rows, depth, SIDE);
  } else if (strip->has_subnormals || panel->has_subnormals) {  // AMX would read them as zeros
    static _Thread_local float a[SIDE * AMX_SLAB] ALIGNED, b[SIDE * AMX_SLAB] ALIGNED;
    widen(strip, depth, false, a), widen(panel, depth, true, b);
    multiply_small(sums, adds, (Matrix){a, depth, 1}, b, strip->rows, depth, SIDE);
  } else {
    multiply_pairs(sums, adds, strip->packed, panel->packed, depth);
  }
}

// p.c is one tile.
static void store_tile(Product p, const float* sums) {
  const int64_t in_vectors = p.n / LANES * LANES;
  for (int64_t i = 0; i < p.m; i++)
    UNROLLED for (int j = 0; j < SIDE; j += LANES) {
      if (j >= in_vectors) break;
      Vector sum = VECTOR(sums + i * SIDE + j);
      if (p.addend.at) sum += read_vector(from(p.addend, i, j).at);
      if (sizeof(C) == sizeof(T)) write_vector((T*)p.c + i * p.c_row + j, sum);
      else VECTOR(p.c + i * p.c_row + j) = sum;
    }
  for (int64_t j = in_vectors; j < p.n; j++)
    for (int64_t i = 0; i < p.m; i++) store_sum(&p, i, j, sums[i * SIDE + j]);
}

static void multiply_block(Product p, int64_t slab, bool amx) {
  static _Thread_local Lines strip, panels[PANELS];
  static _Thread_local float sums[STRIPS][PANELS][SIDE * SIDE] ALIGNED;
  for (int64_t k = 0; k < p.k; k += slab) {
    const int64_t depth = mg_min(slab, p.k - k);
    pack(panels, transposed(from(p.b, k, 0)), p.n, depth, true, amx);
    for (int64_t i = 0; i < p.m; i += SIDE) {
      pack(&strip, from(p.a, i, k), mg_min(SIDE, p.m - i), depth, false, amx);
      for (int64_t j = 0; j < p.n; j += SIDE) {
        float* tile = p.k > slab ? sums[i / SIDE][j / SIDE] : **sums;
        multiply_tile(tile, k > 0, &strip, &panels[j / SIDE], depth, amx);
        if (k + depth == p.k) store_tile(part(p, i, i + strip.rows, j, mg_min(p.n, j + SIDE)), tile);
      }
    }
  }
}

static void multiply_by_tiles(Product p, const Product* whole, Band* band) {
  const bool amx = start_amx();
  const int64_t slab = cut(p.k, SIDE, 1, mg_ceil_divide(p.k, amx ? AMX_SLAB : SLAB));
  const int64_t across = mg_ceil_divide(p.n, PANELS * SIDE);
  const int64_t down = p.k > slab ? mg_ceil_divide(p.m, STRIPS * SIDE) : 1;  // one slab keeps no sums
  for (int64_t j = 0; j < across; j++)
    for (int64_t i = 0; i < down; i++) {
      const int64_t left = cut(p.n, SIDE, j, across), right = cut(p.n, SIDE, j + 1, across);
      multiply_block(part(p, cut(p.m, SIDE, i, down), cut(p.m, SIDE, i + 1, down), left, right), slab, amx);
    }
  if (amx) stop_amx();
}
