// topk over rows of n elements. topk.py chooses among these:
//
//   short rows       topk_short                     x is read once
//   long rows        topk_pick                      x is read once, and k groups of each row again
//   few, very long   topk_maxima, then topk_pick    the same, with the first pass spread over the whole GPU
//   large k          topk_gather, then the sorts    x is read for each round of the search, from cache if it fits
//
// A row with too few groups to choose from is searched whole. Nothing but topk_maxima's maxima and the Searches is
// stored outside the results.

#include "topk.h"
#include "topk_select.cuh"

constexpr int V = 16 / sizeof(T);
constexpr int HELD = 16;    // topk_short: elements that a thread holds
constexpr int TILE = 2048;  // ranks that a block sorts

// The selection in a row that many blocks share.
struct alignas(16) Shared {
  Search search;
  uint64_t taken, counts[DIGITS];
};

static_assert(sizeof(Shared) <= 2096, "topk.py allocates these");

struct Arguments {
  Topk topk;
  int64_t lanes;     // threads for a short row or a group, a power of two up to 32; or blocks for a row
  int64_t room;      // topk_pick: ranks in its list, at least 2 k
  Shared* shared;    // one for each row, or null
  int64_t distance, mirrored;
};

// A row lies in the registers of `lanes` threads. They find the best rank below the last one, k times.
MG_KERNEL topk_short(MG_ARGUMENTS(Arguments) launch) {
  const Topk& a = launch.topk;
  const int lanes = launch.lanes, lane = threadIdx.x & (lanes - 1), k = a.k;
  const int64_t number = mg_thread() >> (__ffs(lanes) - 1);
  const Row row = mg_row(&a, mg_min(number, a.rows - 1));  // spare threads still take part in the exchanges
  Rank ranks[HELD], last = ~(Rank)0, mine = 0;
#pragma unroll
  for (int i = 0; i < HELD; i++) ranks[i] = rank_at(a, row.x, i * lanes + lane);
  for (int j = 0; j < k; j++) {
    Rank best = 0;
#pragma unroll
    for (int i = 0; i < HELD; i++) best = ranks[i] < last && ranks[i] > best ? ranks[i] : best;
    for (int distance = 1; distance < lanes; distance *= 2) {
      const Rank other = exchange(best, distance);
      best = other > best ? other : best;
    }
    last = best;
    const int turn = j & (lanes - 1);  // the lanes keep the winners in turn, and store them together
    if (turn == lane) mine = best;
    if ((turn == lanes - 1 || j == k - 1) && lane <= turn && number < a.rows) mg_emit(&a, row, j - turn + lane, index_of(a, mine));
  }
}

// The best key of a group, found by `lanes` threads with four loads of 16 bytes at a time. Whole warps call this;
// the spare lanes give a group past the last.
MG_INLINE T best_key(const Topk& a, const T* row, int64_t group, int lanes) {
  const int lane = threadIdx.x & (lanes - 1), size = 1 << a.group_bits;
  const int count = group < a.groups ? mg_min(size, a.n - group * size) : 0;
  const T* x = row + group * size * a.stride;
  T best = 0;
  const auto see = [&](T key) { best = key > best ? key : best; };
  if (a.stride == 1 && count == size && (uint64_t)x % 16 == 0) {
    for (int first = lane; first < size / V; first += 4 * lanes) {
      Pack<T, V> packs[4];
#pragma unroll
      for (int p = 0; p < 4; p++) packs[p] = ((const Pack<T, V>*)x)[first + p * lanes];
#pragma unroll
      for (int i = 0; i < 4 * V; i++) see(mg_key(packs[i / V].at[i % V], a.smallest));
    }
  } else {
#pragma unroll 8
    for (int i = lane; i < count; i += lanes) see(mg_key(x[i * a.stride], a.smallest));
  }
  for (int distance = 1; distance < lanes; distance *= 2) see(mg_exchange((Low)best, distance));
  return best;
}

MG_KERNEL topk_maxima(MG_ARGUMENTS(Arguments) launch) {
  const Topk& a = launch.topk;
  const int64_t task = mg_thread() >> (__ffs(launch.lanes) - 1), inner = a.across ? a.rows : a.groups;
  const bool exists = task < a.rows * a.groups;
  const int64_t row = a.across ? task % inner : task / inner, group = a.across ? task / inner : task % inner;
  const T best = best_key(a, mg_row(&a, row).x, exists ? group : a.groups, launch.lanes);
  if (exists && (threadIdx.x & (launch.lanes - 1)) == 0) a.maxima[row * a.groups + group] = best;
}

// A block takes a row. It narrows the row down to a list that holds the best k, and sorts that.
MG_LARGE_KERNEL topk_pick(MG_ARGUMENTS(Arguments) launch) {
  extern __shared__ Rank list[];
  const Topk& a = launch.topk;
  const Row row = mg_row(&a, blockIdx.x);
  const int room = launch.room, bits = a.group_bits, lane_bits = __ffs(launch.lanes) - 1;
  uint32_t* chosen = (uint32_t*)(list + room);  // the numbers of the best groups
  T* maxima = a.maxima ? a.maxima + blockIdx.x * a.groups : (T*)(chosen + room);
  if (!a.maxima) {
    for (int first = 0; first < a.groups; first += blockDim.x >> lane_bits) {
      const int group = first + (threadIdx.x >> lane_bits);
      const T best = best_key(a, row.x, group, launch.lanes);
      if (group < a.groups && (threadIdx.x & (launch.lanes - 1)) == 0) maxima[group] = best;
    }
    __syncthreads();
  }
  const auto element = [&](int64_t i) {
    return rank_at(a, row.x, a.groups ? (int64_t)chosen[i >> bits] << bits | (i & ((1 << bits) - 1)) : i);
  };
  const auto keep = [&](uint32_t place, Rank rank) {
    if (place < room) list[place] = rank;
  };
  int64_t elements = a.n;
  int count = room + 1;
  if (a.groups) {
    const auto group = [&](int64_t i) { return rank_of(a, maxima[i], i); };
    const Rank floor = find_floor(a, group, a.groups, a.k + a.k / 4);
    elements = collect_all(group, a.groups, floor, [&](uint32_t place, Rank rank) { chosen[place] = index_of(a, rank); });
    elements <<= bits;
    // In shuffled data, few elements but the groups' best reach their key, and no second search is needed.
    count = collect_all(element, elements, floor >> LOW_BITS << LOW_BITS, keep);
  }
  if (count > room) count = collect_all(element, elements, find_floor(a, element, elements, room), keep);
  sort(list, count);
  for (int j = threadIdx.x; j < a.k; j += blockDim.x) mg_emit(&a, row, j, index_of(a, list[j]));
}

// Large k. Here `lanes` blocks take a row, and each has one piece of it.
struct Piece {
  int64_t row, number;
};

MG_INLINE Piece find_piece(const Arguments& launch) { return {blockIdx.x / launch.lanes, blockIdx.x % launch.lanes}; }
MG_INLINE int64_t start_of(const Arguments& launch, int64_t piece) {
  return mg_min(launch.topk.n, piece * mg_ceil_divide(launch.topk.n, launch.lanes));
}

// A block of DIGITS threads for each row.
MG_KERNEL topk_begin(MG_ARGUMENTS(Arguments) launch) {
  Shared& shared = launch.shared[blockIdx.x];
  shared.counts[threadIdx.x] = 0;
  if (threadIdx.x == 0) shared.search = new_search(), shared.taken = 0;
}

MG_KERNEL topk_count(MG_ARGUMENTS(Arguments) launch) {
  __shared__ uint32_t counts[DIGITS];
  const Piece piece = find_piece(launch);
  const Search search = launch.shared[piece.row].search;
  if (search.done) return;
  const T* x = mg_row(&launch.topk, piece.row).x;
  const auto element = [&](int64_t i) { return rank_at(launch.topk, x, i); };
  count_digits(element, start_of(launch, piece.number), start_of(launch, piece.number + 1), search, counts);
  for (int digit = threadIdx.x; digit < DIGITS; digit += blockDim.x)
    if (counts[digit]) atomicAdd(launch.shared[piece.row].counts + digit, (uint64_t)counts[digit]);
}

// A block of one warp for each row.
MG_KERNEL topk_narrow(MG_ARGUMENTS(Arguments) launch) {
  Shared& shared = launch.shared[blockIdx.x];
  if (shared.search.done) return;
  narrow(launch.topk, shared.search, shared.counts, launch.topk.k, &shared.search);
  __syncwarp();
  for (int digit = threadIdx.x; digit < DIGITS; digit += WARP) shared.counts[digit] = 0;
}

// Stores the best k, unsorted. A block that has a row to itself does its own search.
MG_LARGE_KERNEL topk_gather(MG_ARGUMENTS(Arguments) launch) {
  const Topk& a = launch.topk;
  const Piece piece = find_piece(launch);
  const Row row = mg_row(&a, piece.row);
  const auto element = [&](int64_t i) { return rank_at(a, row.x, i); };
  const auto keep = [&](int64_t place, Rank rank) { mg_emit(&a, row, place, index_of(a, rank)); };
  if (!launch.shared) {
    collect_all(element, a.n, find_floor(a, element, a.n, a.k), keep);
    return;
  }
  Shared& shared = launch.shared[piece.row];
  collect(element, start_of(launch, piece.number), start_of(launch, piece.number + 1), shared.search.floor, &shared.taken, keep);
}

MG_INLINE Rank stored_rank(const Topk& a, Row row, int64_t place) {
  return rank_of(a, mg_key(row.values[place * a.step], a.smallest), row.indices[place * a.step]);
}

// Sorts each tile of the results; or, with a distance, does the steps of a merge that stay inside a tile.
MG_LARGE_KERNEL topk_sort_tiles(MG_ARGUMENTS(Arguments) launch) {
  __shared__ Rank list[TILE];
  const Topk& a = launch.topk;
  const Piece piece = find_piece(launch);
  const Row row = mg_row(&a, piece.row);
  const int64_t first = piece.number * TILE;
  const int count = mg_min(TILE, a.k - first);
  for (int j = threadIdx.x; j < count; j += blockDim.x) list[j] = stored_rank(a, row, first + j);
  __syncthreads();
  if (launch.distance) merge(list, count, launch.distance, false);
  else sort(list, count);
  for (int j = threadIdx.x; j < count; j += blockDim.x) mg_emit(&a, row, first + j, index_of(a, list[j]));
}

// One step of a merge, across tiles. A thread compares one pair.
MG_KERNEL topk_sort_step(MG_ARGUMENTS(Arguments) launch) {
  const Topk& a = launch.topk;
  const Piece piece = find_piece(launch);
  const Row row = mg_row(&a, piece.row);
  const int64_t i = first_of<int64_t>(piece.number * blockDim.x + threadIdx.x, launch.distance);
  const int64_t j = second_of(i, launch.distance, launch.mirrored);
  if (j >= a.k || stored_rank(a, row, i) > stored_rank(a, row, j)) return;
  const T value = row.values[i * a.step];
  const int64_t index = row.indices[i * a.step];
  row.values[i * a.step] = row.values[j * a.step], row.indices[i * a.step] = row.indices[j * a.step];
  row.values[j * a.step] = value, row.indices[j * a.step] = index;
}
