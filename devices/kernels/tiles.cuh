// Tiles of floats in shared memory, and their products on the tensor cores. A block has four warps.
//
// A tile has 64 rows of WIDTH (32, 64 or 128) elements. A product has 64 rows too, and lies in the registers of the
// block's threads: a warp has 16 rows, and four neighbouring threads share two of those (see row_of and column_of).
// With WARPGROUP, one of Hopper's wgmma instructions does a whole block's work and reads shared memory itself.
// Without it, each warp loads its operands and uses mma, which needs Ampere or later.
//
// TF32_PRODUCTS is 0 if T has 16 bits. For float32 it says how many TF32 products make one: 1, or 3 for float32's own
// accuracy. Those always use mma, because wgmma cannot transpose a tile of TF32.

#include "tensor_cores.cuh"

constexpr int ROWS = 64, BLOCK = 128;
constexpr int PIECE = 16 / sizeof(T);                          // how many elements a thread moves at once
constexpr int PANEL = WIDTH < 8 * PIECE ? WIDTH : 8 * PIECE;  // a tile is stored as panels of this many columns
constexpr int ROW_BYTES = sizeof(T) * PANEL, PANEL_BYTES = ROWS * ROW_BYTES, TILE_BYTES = sizeof(T) * ROWS * WIDTH;

MG_INLINE int tiles_of(int64_t rows) { return ((int)rows + ROWS - 1) / ROWS; }

// Where element i of this thread's registers lies in a product: how far from element 0, and in all.
MG_INLINE int down(int i) { return (i & 2) * 4; }
MG_INLINE int across(int i) { return i / 4 * 8 + i % 2; }
MG_INLINE int row_of(int i) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + down(i); }
MG_INLINE int column_of(int i) { return threadIdx.x % 4 * 2 + across(i); }

// The place of a piece. Pieces trade places within their row, so that those of one column fall in different banks.
// This is the order that wgmma expects.
MG_INLINE int piece_at(int tile, int row, int piece) {
  constexpr int PIECES = PANEL / PIECE;
  return tile + piece / PIECES * PANEL_BYTES + row * ROW_BYTES + (piece % PIECES ^ row * PIECES / 8 % PIECES) * 16;
}

// The place that many rows and pieces further on, if neither sum has a carry. For constants it is one instruction.
MG_INLINE int further(int place, int rows, int pieces) {
  const int step = piece_at(0, rows, pieces);
  return (place ^ step % ROW_BYTES) + step / ROW_BYTES * ROW_BYTES;
}

MG_INLINE void start_copy(int to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(exists ? 16 : 0));
}

// Start to copy a tile in. Of its rows and columns only `rows` and `width` exist; the rest become zero.
MG_INLINE void start_loading(int tile, const T* from, int64_t stride, int rows, int width) {
  constexpr int STEP = BLOCK / (WIDTH / PIECE);
  const int piece = threadIdx.x % (WIDTH / PIECE), row = threadIdx.x / (WIDTH / PIECE), to = piece_at(tile, row, piece);
  from += row * stride + piece * PIECE;
  if (piece * PIECE >= width) rows = 0;
  EACH(i, ROWS, STEP) start_copy(further(to, i, 0), from + i * stride, row + i < rows);
}

// Afterwards all copies have arrived, and every thread has finished with the tiles that it was using.
MG_INLINE void wait_for_tiles() {
  asm volatile("cp.async.wait_all;" ::: "memory");
#if WARPGROUP
  show_writes();
#endif
  __syncthreads();
}

// A 64 x 64 product as the left factor of another. `put_pair` sets its elements i and i + 1.
typedef uint32_t Factor[32 * sizeof(T) / 4];

#if TF32_PRODUCTS
MG_INLINE void put_pair(Factor& p, int i, float first, float second) { p[i] = mg_bits(first), p[i + 1] = mg_bits(second); }
#else
MG_INLINE void put_pair(Factor& p, int i, float first, float second) { p[i / 2] = rounded_pair(first, second); }
#endif

// Round a result of `accumulate` into a tile that is no longer needed. From there it can be stored in wide pieces.
MG_INLINE void set_down(const float (&x)[WIDTH / 2], int tile) {
  wait_for_tiles();
#if TF32_PRODUCTS
  EACH(panel, WIDTH / PANEL, 1) EACH(i, 4, 1) {
    const float* from = x + 16 * panel + i;
    *(float4*)(shared_memory + piece_at(tile, row_of(i), 8 * panel + column_of(i))) = {from[0], from[4], from[8], from[12]};
  }
#else
  EACH(i, WIDTH / 2, 2)
    *(uint32_t*)(shared_memory + piece_at(tile, row_of(i), i / 4) + threadIdx.x % 4 * 4) = rounded_pair(x[i], x[i + 1]);
#endif
  __syncthreads();
}

MG_INLINE void store(T* to, int64_t stride, int rows, int width, int tile) {
  const int piece = threadIdx.x % (WIDTH / PIECE);
  EACH(i, ROWS, BLOCK / (WIDTH / PIECE)) {
    const int row = i + threadIdx.x / (WIDTH / PIECE);
    if (row < rows && piece * PIECE < width)
      *(Bytes16*)(to + row * stride + piece * PIECE) = *(Bytes16*)(shared_memory + piece_at(tile, row, piece));
  }
}

// Two products, of which the results may be read after wait_for:
//   multiply_rows(c, a, b)  c = a bᵀ, for two tiles
//   accumulate(c, p, b)     c += p b, for a Factor p and a tile b. Only `set_down` knows the order of c's columns.

#if WARPGROUP

#define OUT4(x, i) "+f"(x[i]), "+f"(x[i + 1]), "+f"(x[i + 2]), "+f"(x[i + 3])
#define OUT16(x, i) OUT4(x, i), OUT4(x, i + 4), OUT4(x, i + 8), OUT4(x, i + 12)
#define FIRST16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST32 FIRST16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define WGMMA(SHAPE) "wgmma.mma_async.sync.aligned." SHAPE ".f32." HALF "." HALF " "

// How wgmma is told of an operand: its start, the distance between groups of eight rows, and the order of pieces.
MG_INLINE uint64_t describe(int offset) {
  return shared_address(offset) / 16 | 1u << 16 | (uint64_t)(8 * ROW_BYTES / 16) << 32 | (PANEL == 64 ? 1ull : 2ull) << 62;
}

MG_INLINE void multiply_rows(float (&c)[32], int a, int b) {
  begin_products();
  EACH(k, WIDTH, 16) {
    const int step = (k / PANEL * PANEL_BYTES + k % PANEL * 2) / 16;
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %34, 0;" WGMMA("m64n64k16") "{" FIRST32 "}, %32, %33, add, 1, 1, 0, 0; }"
                 : OUT16(c, 0), OUT16(c, 16) : "l"(describe(a) + step), "l"(describe(b) + step), "r"(k));
  }
  end_products();
}

MG_INLINE void accumulate(float (&c)[WIDTH / 2], const Factor& p, int b) {
  pin(c);
  begin_products();
  EACH(k, 4, 1)
    EACH(panel, WIDTH / PANEL, 1) {
      const uint64_t rows = describe(b) + (panel * PANEL_BYTES + k * 16 * ROW_BYTES) / 16;
#define INPUTS "r"(p[4 * k]), "r"(p[4 * k + 1]), "r"(p[4 * k + 2]), "r"(p[4 * k + 3]), "l"(rows)
#if WIDTH == 32
      asm volatile(WGMMA("m64n32k16") "{" FIRST16 "}, {%16,%17,%18,%19}, %20, 1, 1, 1, 1;" : OUT16(c, 0) : INPUTS);
#else
      asm volatile(WGMMA("m64n64k16") "{" FIRST32 "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1;"
                   : OUT16(c, 32 * panel), OUT16(c, 32 * panel + 16) : INPUTS);
#endif
    }
  end_products();
}

// Wait for this product, after which LATER more were started.
template <int LATER = 0, int N>
MG_INLINE void wait_for(float (&c)[N]) {
  wait_for_products<LATER>();
  pin(c);
}

#else

// Four matrices, each of eight rows of one piece. Each thread names one of their rows.
#define LOAD_MATRICES(HOW, r, offset)                                        \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" HOW ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(offset)))

#if TF32_PRODUCTS

// Four floats as sums of two TF32 numbers. The tensor cores would cut off the last 13 bits, so `high` is rounded first.
struct Operand {
  uint32_t high[4], low[4];
  __device__ Operand(const uint32_t* x) {
    EACH(i, 4, 1) {
#if __CUDA_ARCH__ >= 900
      asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(high[i]) : "f"(mg_from_bits(x[i])));
#else
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(high[i]) : "f"(mg_from_bits(x[i])));
#endif
      low[i] = mg_bits(mg_from_bits(x[i]) - mg_from_bits(high[i]));
    }
  }
};
#define MMA "m16n8k8.row.col.f32.tf32.tf32.f32"

#else

typedef const uint32_t* Operand;
#define MMA "m16n8k16.row.col.f32." HALF "." HALF ".f32"

#endif

constexpr bool IS_SPLIT = TF32_PRODUCTS == 3;

// c += a b, for 16 x 8 elements of c, over two pieces of a's rows.
MG_INLINE void mma(float* c, const uint32_t* a, const uint32_t* b) {
  asm("mma.sync.aligned." MMA " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// The same for 16 x 16 elements of c. The tensor cores round each sum toward zero, so long sums drift. To keep them
// short, the two small products of split operands are added up in `rest`.
MG_INLINE void add_product(float* c, float* rest, const Operand& a, const Operand& b) {
  EACH(half, 2, 1) {
#if TF32_PRODUCTS
    if (IS_SPLIT) mma(rest + 4 * half, a.low, b.high + 2 * half), mma(rest + 4 * half, a.high, b.low + 2 * half);
    mma(c + 4 * half, a.high, b.high + 2 * half);
#else
    mma(c + 4 * half, a, b + 2 * half);
#endif
  }
}

MG_INLINE void multiply_rows(float (&c)[32], int a, int b) {
  const int lane = threadIdx.x % 32;
  a = piece_at(a, threadIdx.x / 32 * 16 + lane % 16, lane / 16), b = piece_at(b, lane / 16 * 8 + lane % 8, lane / 8 % 2);
  uint32_t left[4], right[4];
  float rest[32] = {};
  EACH(i, 32, 1) c[i] = 0;
#pragma unroll (IS_SPLIT && WIDTH > 64 ? 2 : 16)  // the widest runs faster as a loop
  for (int piece = 0; piece < WIDTH / PIECE; piece += 2) {
    LOAD_MATRICES("", left, further(a, 0, piece));
    EACH(n, 4, 1) {
      LOAD_MATRICES("", right, further(b, 16 * n, piece));
      add_product(c + 8 * n, rest + 8 * n, left, right);
    }
  }
  if (IS_SPLIT) EACH(i, 32, 1) c[i] += rest[i];
}

#if TF32_PRODUCTS

// Two reorderings save all exchanges between threads. mma expects a thread to hold terms t and t + 4 of a sum, where p
// has 2t and 2t + 1, so the thread takes those rows of b. It reads a whole piece of each, and gives each element to
// another mma. So element 4 j + i of a panel of c is element j of piece column_of(i).
MG_INLINE void accumulate(float (&c)[WIDTH / 2], const Factor& p, int b) {
  b = piece_at(b, column_of(0), threadIdx.x % 32 / 4);
  EACH(panel, WIDTH / PANEL, 1) {
    float fresh[16] = {}, rest[16] = {}, *sum = IS_SPLIT ? fresh : c + 16 * panel;
    EACH(k, 32, 4) {
      const uint32_t left[4] = {p[k], p[k + 2], p[k + 1], p[k + 3]};
      const auto piece = [&](int row) { return *(uint4*)(shared_memory + further(b, row, 8 * panel)); };
      const uint4 even = piece(2 * k), odd = piece(2 * k + 1);
      const uint32_t right[8] = {even.x, odd.x, even.y, odd.y, even.z, odd.z, even.w, odd.w};
      add_product(sum, rest, left, right), add_product(sum + 8, rest + 8, left, right + 4);
    }
    if (IS_SPLIT) EACH(i, 16, 1) c[16 * panel + i] += fresh[i] + rest[i];
  }
}

#else

MG_INLINE void accumulate(float (&c)[WIDTH / 2], const Factor& p, int b) {
  b = piece_at(b, threadIdx.x % 16, threadIdx.x % 32 / 16);
  uint32_t right[4];
  EACH(k, 4, 1) EACH(n, WIDTH / 16, 1) {
    LOAD_MATRICES(".trans", right, further(b, 16 * k, 2 * n));
    add_product(c + 8 * n, nullptr, p + 4 * k, right);
  }
}

#endif

template <int LATER = 0, int N>
MG_INLINE void wait_for(float (&c)[N]) {}

#endif
