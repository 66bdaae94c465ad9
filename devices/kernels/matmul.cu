// c = a b + addend for 16-bit floats on Hopper's tensor cores, with an epilogue that the compiler prints at the end.
//
// There is one block for each multiprocessor, and it takes tile after tile of c. Its threads form an assembly line:
//
//   memory --loader--> STAGES of a and b --multiplier--> SLOTS for a finished tile --finishers--> memory
//
// The stages and the slots are queues in shared memory. So while the finishers run the epilogue on one tile, which is
// mostly waiting for memory, the multiplier keeps the tensor cores busy with the next.
//
// c is M x N, and each sum has K terms. A tile is ROWS x COLUMNS. Its columns come from PARTS equal parts of c's rows,
// so that an epilogue finds SwiGLU's gate and up in one tile. The blocks of a CLUSTER take tiles that lie one above
// the other, and share the loads of b. A_ACROSS and B_ACROSS say that an operand's lines run across the sum.
//
// Without an epilogue, a launch may hold several PRODUCTS that differ in M and N.

#include "hopper.cuh"

struct Product {
  Map a, b, c;
  const T* addend;
  int first_tile, across;  // where its tiles start among those of all products, and how many lie side by side
};

struct Arguments {
  Product products[PRODUCTS];
  void* pointers[POINTERS];  // the epilogue's
};

struct Tile {
  int product, top, left;  // `left` is a column of a part
  int bottom;              // the finishers know this and the rest
  int slot, barrier, lap;  // where it will lie in shared memory, and what says that it does
  __device__ void wait_until_finished() const { wait(barrier, lap); }
};

// What the compiler prints. `fetch_row` asks early for the memory that the epilogue will read in one row of a tile.
MG_INLINE void epilogue(const Arguments& a, Tile tile, int finisher);
MG_INLINE void fetch_row(const Arguments& a, int row, int left);

// ---- Tiles ----

constexpr int PART = N / PARTS, PART_COLUMNS = COLUMNS / PARTS, STEPS = (K + BOX - 1) / BOX;
constexpr int DOWN = (M + ROWS * CLUSTER - 1) / (ROWS * CLUSTER), ACROSS = (PART + PART_COLUMNS - 1) / PART_COLUMNS;
constexpr int BAND = 2;  // the tiles in flight come from so many rows of tiles, and share their operands in the L2 cache

#define EACH_TILE(number) for (int number = blockIdx.x / CLUSTER; number < TILES / CLUSTER; number += gridDim.x / CLUSTER)

MG_INLINE Tile tile_at(const Arguments& a, unsigned number) {
  if (PRODUCTS > 1) {
    int p = 0;
    EACH(i, PRODUCTS, 1) if (number >= a.products[i].first_tile) p = i;
    const int rest = number - a.products[p].first_tile, across = a.products[p].across;
    return {p, rest / across * ROWS, rest % across * COLUMNS};
  }
  const unsigned first = number / (BAND * ACROSS) * BAND, rest = number - first * ACROSS;
  const unsigned height = first + BAND <= DOWN ? BAND : DOWN % BAND;
  return {0, int(((first + rest % height) * CLUSTER + blockIdx.x % CLUSTER) * ROWS), int(rest / height * PART_COLUMNS)};
}

MG_INLINE int column_in_c(Tile tile, int column) { return column / PART_COLUMNS * PART + tile.left + column % PART_COLUMNS; }

MG_INLINE int place_of(int slot, unsigned row, unsigned column) {
  return slot + column / BOX * ROWS * LINE_BYTES + in_box(row, column % BOX);
}

// Where the epilogue finds an element of c.
MG_INLINE const T* in_tile(Tile tile, int row, unsigned column) {
  if (PARTS > 1) column -= column / PART * (PART - PART_COLUMNS);
  return (const T*)(shared_memory + place_of(tile.slot, row - tile.top, column - tile.left));
}

// ---- Queues ----

// A ring of places in shared memory, each with a barrier that says it is full and one that says it is free.
// Each thread at either end has its own Queue, which knows where that thread is in the ring.
template <int START, int PLACES, int BYTES, int BARRIERS>
struct Queue {
  static constexpr int END = START + PLACES * BYTES;
  int index = 0, lap = 0;
  __device__ int place() const { return START + index * BYTES; }
  __device__ int full() const { return BARRIERS + index * 16; }
  __device__ int free() const { return full() + 8; }
  __device__ void wait_until_full() const { wait(full(), lap); }
  __device__ void wait_until_free() const { wait(free(), lap - 1); }
  __device__ void advance() { if (++index == PLACES) index = 0, lap++; }
};

constexpr int A_BYTES = ROWS * LINE_BYTES, STAGE_BYTES = A_BYTES + COLUMNS * LINE_BYTES, SLOT_BYTES = ROWS * COLUMNS * 2;
constexpr int BARRIERS = STAGES * STAGE_BYTES + SLOTS * SLOT_BYTES;
typedef Queue<0, STAGES, STAGE_BYTES, BARRIERS> Stages;
typedef Queue<Stages::END, SLOTS, SLOT_BYTES, BARRIERS + STAGES * 16> Slots;

// ---- The three kinds of worker ----

// One thread keeps the copy engine busy.
MG_INLINE void load(const Arguments& a) {
  Stages stage;
  EACH_TILE(number) {
    const Tile tile = tile_at(a, number);
    const Product& p = a.products[tile.product];
    _Pragma("unroll 1") for (int k = 0; k < K; k += BOX, stage.advance()) {
      stage.wait_until_free();
      arrive_expecting(stage.full(), STAGE_BYTES);
      EACH(i, ROWS / BOX, 1) {
        const int row = tile.top + i * BOX;
        start_loading<1>(stage.place() + i * BOX_BYTES, p.a, A_ACROSS ? k : row, A_ACROSS ? row : k, stage.full());
      }
      EACH(j, COLUMNS / BOX, 1) {
        const int column = column_in_c(tile, j * BOX), to = stage.place() + A_BYTES + j * BOX_BYTES;
        if (j % CLUSTER == blockIdx.x % CLUSTER)
          start_loading<CLUSTER>(to, p.b, B_ACROSS ? k : column, B_ACROSS ? column : k, stage.full());
      }
    }
  }
  // The other blocks arrive at this one's barriers, so it must outlive their last use.
  if (CLUSTER > 1) EACH(i, STAGES, 1) stage.wait_until_free(), stage.advance();
}

MG_INLINE void release(Stages stage) {
  const int lane = threadIdx.x % 32;
  if (lane < CLUSTER) CLUSTER == 1 ? arrive(stage.free()) : arrive_in_block(stage.free(), lane);
}

// One warpgroup has a tile's sums in its registers, in pieces of 64 x WIDTH. A warp has 16 of a piece's rows, and a
// thread has two neighbours out of every eight columns in two of those.
constexpr int PIECES = ROWS / BOX * (COLUMNS / WIDTH);

MG_INLINE void multiply(const Arguments& a) {
  const int lane = threadIdx.x % 32, warp_top = threadIdx.x / 32 % 4 * 16;
  const auto top = [&](int piece) { return piece / (COLUMNS / WIDTH) * BOX; };
  const auto left = [&](int piece) { return piece % (COLUMNS / WIDTH) * WIDTH; };
  float sums[PIECES][WIDTH / 2];
  Stages stage;
  Slots slot;
  EACH_TILE(number) {
    const Tile tile = tile_at(a, number);
    if (HAS_ADDEND) EACH(p, PIECES, 1) EACH(i, WIDTH / 4, 1) {
      const int64_t row = min(tile.top + top(p) + warp_top + lane / 4 + i % 2 * 8, M - 1);
      const int column = min(column_in_c(tile, left(p) + i / 2 * 8) + lane % 4 * 2, N - 2);
      const Pack<T, 2> pair = *(const Pack<T, 2>*)(a.products[0].addend + row * ADDEND_ROW + column);
      sums[p][2 * i] = T_read(pair.at[0]), sums[p][2 * i + 1] = T_read(pair.at[1]);
    }
    EACH(p, PIECES, 1) pin(sums[p]);

    Stages previous;
    _Pragma("unroll 1") for (int step = 0; step < STEPS; step++, previous = stage, stage.advance()) {
      stage.wait_until_full();
      begin_products();
      EACH(i, 4, 1) EACH(p, PIECES, 1) {
        const uint64_t from_a = describe(stage.place() + top(p) * LINE_BYTES, A_ACROSS, i);
        const uint64_t from_b = describe(stage.place() + A_BYTES + left(p) * LINE_BYTES, B_ACROSS, i);
        ADD_PRODUCT(sums[p], from_a, from_b, int(HAS_ADDEND || step || i));  // or else it overwrites the sums
      }
      end_products();
      wait_for_products<1>();
      if (step) release(previous);
    }
    wait_for_products<0>();
    EACH(p, PIECES, 1) pin(sums[p]);
    release(previous);

    slot.wait_until_free();
    EACH(p, PIECES, 1) EACH(j, WIDTH / 16, 1)
      store_sums(place_of(slot.place(), top(p) + warp_top + lane % 16, left(p) + j * 16 + lane / 16 * 8), sums[p] + 8 * j);
    show_writes();
    arrive(slot.full());
    slot.advance();
  }
}

// Of c itself, only the columns from KEPT_START to KEPT_END have to reach memory.
MG_INLINE void finish(const Arguments& a, int finisher) {
  Slots slot;
  int turn = finisher;  // where the rows do not go round evenly, the warpgroups take turns at having fewer
  EACH_TILE(number) {
    Tile tile = tile_at(a, number);
    tile.bottom = min(tile.top + ROWS, M), tile.slot = slot.place(), tile.barrier = slot.full(), tile.lap = slot.lap;
    if (tile.top + finisher < tile.bottom) fetch_row(a, tile.top + finisher, tile.left);
    if (KEPT_END && finisher < 32) {
      tile.wait_until_finished();
      if (finisher == 0) EACH(j, COLUMNS / BOX, 1) EACH(i, ROWS / BOX, 1) {
        const int column = column_in_c(tile, j * BOX);
        if (column < KEPT_END && column + BOX > KEPT_START)
          start_storing(a.products[tile.product].c, tile.top + i * BOX, column, place_of(tile.slot, i * BOX, j * BOX));
      }
    }
    epilogue(a, tile, turn);
    turn = (turn + 128) % (128 * FINISHERS);
    tile.wait_until_finished();  // in case the epilogue had no work here
    if (finisher == 0) wait_for_stores();
    arrive(slot.free());
    slot.advance();
  }
}

// ---- The kernel ----

// It has a warpgroup for the loader, one for the multiplier, and FINISHERS more.
extern "C" __global__ void __launch_bounds__(128 * (2 + FINISHERS), 1) CLUSTER_SIZE NAME(MG_ARGUMENTS(Arguments) a) {
  if (threadIdx.x == 0) {
    fetch_map(a.products[0].a), fetch_map(a.products[0].b), fetch_map(a.products[0].c);
    for (Stages x; !x.lap; x.advance()) set_up(x.full(), 1), set_up(x.free(), 4 * CLUSTER);
    for (Slots x; !x.lap; x.advance()) set_up(x.full(), 128), set_up(x.free(), 128 * FINISHERS);
    show_writes();
  }
  CLUSTER == 1 ? __syncthreads() : synchronize_cluster();
  mg_await_earlier_kernels();

  const int group = __shfl_sync(0xFFFFFFFFu, threadIdx.x / 128, 0);  // the compiler then knows that a warp agrees on it
  if (group == 0) {
    use_registers<FOR_LOADING, AT_START>();
    if (threadIdx.x == 0) load(a);
  } else if (group == 1) {
    use_registers<FOR_MULTIPLYING, AT_START>();
    multiply(a);
  } else {
    use_registers<FOR_FINISHING, AT_START>();
    finish(a, threadIdx.x - 256);
  }
}
