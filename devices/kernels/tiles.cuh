// Tiles of 16-bit floats in shared memory, and their products on the tensor cores. A block has four warps.
//
// A tile has 64 rows of WIDTH (32, 64 or 128) elements. A product has 64 rows too, and lies in the registers of the
// block's threads: a warp has 16 rows, and four neighbouring threads share two of those (see row_of and column_of).
// With WARPGROUP, one of Hopper's wgmma instructions does a whole block's work and reads shared memory itself.
// Without it, each warp loads its operands and uses mma, which needs Ampere or later.

constexpr int ROWS = 64, BLOCK = 128;
constexpr int PANEL = WIDTH < 64 ? WIDTH : 64;  // a tile is stored as panels of this many columns
constexpr int ROW_BYTES = 2 * PANEL, PANEL_BYTES = ROWS * ROW_BYTES, TILE_BYTES = 2 * ROWS * WIDTH;

extern __shared__ __align__(1024) char shared_memory[];

// Where element i of this thread's registers lies in a product.
MG_INLINE int row_of(int i) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + (i & 2) * 4; }
MG_INLINE int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

MG_INLINE uint32_t shared_address(int offset) { return (uint32_t)__cvta_generic_to_shared(shared_memory) + offset; }

// The place of a piece of eight elements. Pieces trade places within their row, so that those of one column fall
// in different banks. This is the order that wgmma expects.
MG_INLINE int piece_at(int tile, int row, int piece) {
  constexpr int PIECES = PANEL / 8;
  return tile + piece / PIECES * PANEL_BYTES + row * ROW_BYTES + (piece % PIECES ^ row * PIECES / 8 % PIECES) * 16;
}

MG_INLINE void start_copy(int to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(exists ? 16 : 0));
}

// Start to copy a tile in. Of its rows and columns only `rows` and `width` exist; the rest become zero.
MG_INLINE void start_loading(int tile, const T* from, int64_t stride, int rows, int width) {
  constexpr int STEP = BLOCK / (WIDTH / 8);
  const int piece = threadIdx.x % (WIDTH / 8), row = threadIdx.x / (WIDTH / 8), to = piece_at(tile, row, piece);
  from += row * stride + piece * 8;
  if (piece * 8 >= width) rows = 0;
#pragma unroll
  for (int i = 0; i < ROWS; i += STEP) start_copy(to + i * ROW_BYTES, from + i * stride, row + i < rows);
}

// Afterwards all copies have arrived, and every thread has finished with the tiles that it was using.
MG_INLINE void wait_for_tiles() {
  asm volatile("cp.async.wait_all;" ::: "memory");
#if WARPGROUP
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
  __syncthreads();
}

MG_INLINE uint32_t rounded_pair(float first, float second) {
  uint32_t pair;
  asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// Round a product and write it out. It passes through a tile that is no longer needed, so that stores are wide.
MG_INLINE void store(T* to, int64_t stride, int rows, int width, const float (&x)[WIDTH / 2], int tile) {
  wait_for_tiles();
#pragma unroll
  for (int i = 0; i < WIDTH / 2; i += 2)
    *(uint32_t*)(shared_memory + piece_at(tile, row_of(i), i / 4) + threadIdx.x % 4 * 4) = rounded_pair(x[i], x[i + 1]);
  __syncthreads();
  const int piece = threadIdx.x % (WIDTH / 8);
#pragma unroll
  for (int i = 0; i < ROWS; i += BLOCK / (WIDTH / 8)) {
    const int row = i + threadIdx.x / (WIDTH / 8);
    if (row < rows && piece * 8 < width)
      *(Bytes16*)(to + row * stride + piece * 8) = *(Bytes16*)(shared_memory + piece_at(tile, row, piece));
  }
}

// Two products, of which the results may be read after wait_for:
//   multiply_rows(c, a, b)  c = a bᵀ, for two tiles
//   accumulate(c, p, b)     c += p b, for a tile b, and a 64 x 64 product p that rounded_pair has rounded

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

template <int N>
MG_INLINE void pin(float (&x)[N]) {  // keeps the compiler from moving their uses across this point
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(x[i])::"memory");
}

MG_INLINE void multiply_rows(float (&c)[32], int a, int b) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int k = 0; k < WIDTH; k += 16) {
    const int step = (k / PANEL * PANEL_BYTES + k % PANEL * 2) / 16;
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %34, 0;" WGMMA("m64n64k16") "{" FIRST32 "}, %32, %33, add, 1, 1, 0, 0; }"
                 : OUT16(c, 0), OUT16(c, 16) : "l"(describe(a) + step), "l"(describe(b) + step), "r"(k));
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

MG_INLINE void accumulate(float (&c)[WIDTH / 2], const uint32_t (&p)[16], int b) {
  pin(c);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int k = 0; k < 4; k++)
#pragma unroll
    for (int panel = 0; panel < WIDTH / PANEL; panel++) {
      const uint64_t rows = describe(b) + (panel * PANEL_BYTES + k * 16 * ROW_BYTES) / 16;
#define INPUTS "r"(p[4 * k]), "r"(p[4 * k + 1]), "r"(p[4 * k + 2]), "r"(p[4 * k + 3]), "l"(rows)
#if WIDTH == 32
      asm volatile(WGMMA("m64n32k16") "{" FIRST16 "}, {%16,%17,%18,%19}, %20, 1, 1, 1, 1;" : OUT16(c, 0) : INPUTS);
#else
      asm volatile(WGMMA("m64n64k16") "{" FIRST32 "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1;"
                   : OUT16(c, 32 * panel), OUT16(c, 32 * panel + 16) : INPUTS);
#endif
    }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Wait for this product, after which LATER more were started.
template <int LATER = 0, int N>
MG_INLINE void wait_for(float (&c)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory");
  pin(c);
}

#else

// Four 8 x 8 matrices. Each thread names one of their rows.
#define LOAD_MATRICES(HOW, r, offset)                                        \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" HOW ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(offset)))

// c += a b, for 16 x 16 matrices.
MG_INLINE void mma(float* c, const uint32_t* a, const uint32_t* b) {
#pragma unroll
  for (int half = 0; half < 2; half++, c += 4, b += 2)
    asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

MG_INLINE void multiply_rows(float (&c)[32], int a, int b) {
  const int lane = threadIdx.x % 32;
  uint32_t left[4], right[4];
#pragma unroll
  for (int i = 0; i < 32; i++) c[i] = 0;
#pragma unroll
  for (int piece = 0; piece < WIDTH / 8; piece += 2) {
    LOAD_MATRICES("", left, piece_at(a, threadIdx.x / 32 * 16 + lane % 16, piece + lane / 16));
#pragma unroll
    for (int n = 0; n < 4; n++) {
      LOAD_MATRICES("", right, piece_at(b, 16 * n + lane / 16 * 8 + lane % 8, piece + lane / 8 % 2));
      mma(c + 8 * n, left, right);
    }
  }
}

MG_INLINE void accumulate(float (&c)[WIDTH / 2], const uint32_t (&p)[16], int b) {
  const int lane = threadIdx.x % 32;
  uint32_t right[4];
#pragma unroll
  for (int k = 0; k < 4; k++)
#pragma unroll
    for (int n = 0; n < WIDTH / 16; n++) {
      LOAD_MATRICES(".trans", right, piece_at(b, 16 * k + lane % 16, 2 * n + lane / 16));
      mma(c + 8 * n, p + 4 * k, right);
    }
}

template <int LATER = 0, int N>
MG_INLINE void wait_for(float (&c)[N]) {}

#endif
