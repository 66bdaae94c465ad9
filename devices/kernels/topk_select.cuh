// Selecting and sorting inside one block, for topk.cu.
//
// A rank is an element's key with n - index below it. The better element has the larger rank, no two of a row
// are equal, and 0 means no element. So ties need no special care, and constant data is like any other.

#if WIDE_RANKS
typedef unsigned __int128 Rank;
typedef uint64_t Low;
#else
typedef uint64_t Rank;
typedef uint32_t Low;
#endif

constexpr int LOW_BITS = 8 * sizeof(Low), WARP = 32, DIGITS = 256;

MG_INLINE Rank rank_of(const Topk& a, T key, int64_t index) { return (Rank)key << LOW_BITS | (Low)(a.n - index); }
MG_INLINE int64_t index_of(const Topk& a, Rank rank) { return a.n - (Low)rank; }

MG_INLINE Rank rank_at(const Topk& a, const T* x, int64_t index) {
  return index < a.n ? rank_of(a, mg_key(x[index * a.stride], a.smallest), index) : 0;
}

MG_INLINE Rank exchange(Rank rank, int distance) {
  return (Rank)mg_exchange((Low)(rank >> LOW_BITS), distance) << LOW_BITS | mg_exchange((Low)rank, distance);
}

// Radix selection. Each round counts the next byte of the ranks that begin as `floor` does, and extends `floor`
// by the byte that the k-th best has there.
struct Search {
  Rank floor;
  int64_t above;  // how many ranks begin with more than `floor`
  int shift;      // of the next byte
  bool done;
};

MG_INLINE Search new_search() { return {0, 0, LOW_BITS + KEY_BITS - 8, false}; }

// Counts item(first), ..., item(end - 1) into shared memory.
template <typename Item>
MG_INLINE void count_digits(Item item, int64_t first, int64_t end, const Search& search, uint32_t* counts) {
  for (int digit = threadIdx.x; digit < DIGITS; digit += blockDim.x) counts[digit] = 0;
  __syncthreads();
#pragma unroll 4
  for (int64_t i = first + threadIdx.x; i < end; i += blockDim.x) {
    const Rank rank = item(i), rest = (rank ^ search.floor) >> search.shift;
    if (rank && rest < DIGITS) atomicAdd(counts + (uint32_t)rest, 1u);
  }
  __syncthreads();
}

// One warp reads the counts, from the highest byte down. The search is done when at most `enough` ranks reach
// the floor; at least k always do.
template <typename Count>
MG_INLINE void narrow(const Topk& a, Search search, const Count* counts, int64_t enough, Search* next) {
  constexpr int EACH = DIGITS / WARP;
  const int top = DIGITS - 1 - EACH * threadIdx.x;
  Count sum = 0;
  for (int i = 0; i < EACH; i++) sum += counts[top - i];
  int64_t above = search.above;
  for (int distance = 1; distance < WARP; distance *= 2) {
    const Count other = mg_exchange(sum, distance);
    above += threadIdx.x & distance ? other : 0;
    sum += other;
  }
  __syncwarp();
  for (int digit = top; digit > top - EACH; above += counts[digit--]) {
    const int64_t reaching = above + counts[digit];
    if (above >= a.k || reaching < a.k) continue;
    const int shift = search.shift == LOW_BITS ? (a.index_bits - 1) / 8 * 8 : search.shift - 8;  // skip bytes that are 0
    *next = {search.floor | (Rank)digit << search.shift, above, shift, reaching <= enough};
  }
}

// A rank that between k and `enough` of the items reach.
template <typename Item>
MG_INLINE Rank find_floor(const Topk& a, Item item, int64_t count, int64_t enough) {
  __shared__ uint32_t counts[DIGITS];
  __shared__ Search next;
  Search search = new_search();
  while (!search.done && count > enough) {
    count_digits(item, 0, count, search, counts);
    if (threadIdx.x < WARP) narrow(a, search, counts, enough, &next);
    __syncthreads();
    search = next;
  }
  return search.floor;
}

// Calls keep(place, rank) for the items that reach the floor, with places from `taken` on, in no particular order.
template <typename Item, typename Count, typename Keep>
MG_INLINE void collect(Item item, int64_t first, int64_t end, Rank floor, Count* taken, Keep keep) {
#pragma unroll 4
  for (int64_t i = first + threadIdx.x; i < end; i += blockDim.x) {
    const Rank rank = item(i);
    if (rank && rank >= floor) keep(atomicAdd(taken, (Count)1), rank);
  }
}

// The same for all items, counting from 0. Every thread gets their number.
template <typename Item, typename Keep>
MG_INLINE int collect_all(Item item, int64_t count, Rank floor, Keep keep) {
  __shared__ uint32_t taken;
  __syncthreads();
  if (threadIdx.x == 0) taken = 0;
  __syncthreads();
  collect(item, 0, count, floor, &taken, keep);
  __syncthreads();
  return taken;
}

// A bitonic sort, in the form whose comparisons all put the better rank first; so a list of any length behaves as
// if it were padded with the worst. Merging sorted runs of d starts with a mirrored step at distance d, and goes on
// with plain steps at d / 2, ..., 1. These give the two places that pair number `pair` compares.
template <typename Index>
MG_INLINE Index first_of(Index pair, Index distance) { return pair + (pair & -distance); }
template <typename Index>
MG_INLINE Index second_of(Index first, Index distance, bool mirrored) { return first ^ (mirrored ? 2 * distance - 1 : distance); }

MG_INLINE void merge(Rank* list, int count, int distance, bool mirrored) {
  for (; distance; distance /= 2, mirrored = false) {
    for (int pair = threadIdx.x, i; (i = first_of(pair, distance)) < count; pair += blockDim.x) {
      const int j = second_of(i, distance, mirrored);
      if (j >= count) continue;
      const Rank first = list[i], second = list[j];
      if (second > first) list[i] = second, list[j] = first;
    }
    __syncthreads();
  }
}

MG_INLINE void sort(Rank* list, int count) {
  for (int run = 1; run < count; run *= 2) merge(list, count, run, true);
}
