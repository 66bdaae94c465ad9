// topk over rows of n elements. `topk_maxima` reads x once, and threads share the groups. In `topk_pick` they
// share the rows; it reads the best groups again, or the whole of a row that has no groups. `topk_short` stands alone.
//
// The k-th best key is found bit by bit, by counting the keys that reach a guess. Counting is a vector loop
// without branches, so no order of the data is slow. The winners are then sorted where the indices will be.

#include "topk.h"

#define STAGED (32768 / (int)sizeof(T))  // this many keys stay in the first-level cache between counts
#define FEW 32                           // are sorted by counting

typedef struct {
  Topk a;
  int64_t* chosen;      // [rows, k]: room for the numbers of the best groups
  T* keys;              // [threads, room]: for more keys than STAGED, if that is little beside x
  int64_t room, threads;
} Pick;

// Short rows and a small k. Each lane of a vector has a row, and a sorted list of its best k, through which every
// element sinks. Threads share the rows, and x is read once.
int topk_short(const Topk* a, int thread, int threads) {
  enum { LANES = 64 / (WIDE_RANKS ? 8 : 4), MOST_N = 1024, MOST_K = 64 };
  const int64_t n = a->n, k = a->k, stride = a->stride, end = mg_share(a->rows, thread + 1, threads);
  const bool smallest = a->smallest;
  for (int64_t first = mg_share(a->rows, thread, threads); first < end; first += LANES) {
    Row rows[LANES];
    T bits[MOST_N][LANES];
    for (int lane = 0; lane < LANES; lane++) {
      rows[lane] = mg_row(a, mg_min(first + lane, end - 1));
      for (int64_t i = 0; i < n; i++) bits[i][lane] = rows[lane].x[i * stride];
    }
    // A rank is a key with n - index below it. A key of 64 bits lies apart from the rest. The last one sinks.
    int64_t ranks[MOST_K + 1][LANES];
    uint64_t keys[MOST_K + 1][LANES];
    memset(ranks, 0, k * sizeof ranks[0]);
    if (WIDE_RANKS) memset(keys, 0, k * sizeof keys[0]);
    for (int64_t i = 0; i < n; i++) {
#pragma omp simd
      for (int lane = 0; lane < LANES; lane++) {
        const uint64_t key = mg_key(bits[i][lane], smallest);
        ranks[MOST_K][lane] = (WIDE_RANKS ? 0 : key << 16) | (n - i);
        if (WIDE_RANKS) keys[MOST_K][lane] = key;
      }
      for (int64_t j = 0; j < mg_min(k, MOST_K); j++)
#pragma omp simd
        for (int lane = 0; lane < LANES; lane++) {
          const int64_t held = ranks[j][lane], sinking = ranks[MOST_K][lane];
          bool stays = held > sinking;
          if (WIDE_RANKS) {
            const uint64_t held_key = keys[j][lane], sinking_key = keys[MOST_K][lane];
            stays = (held_key > sinking_key) | ((held_key == sinking_key) & stays);
            keys[j][lane] = stays ? held_key : sinking_key, keys[MOST_K][lane] = stays ? sinking_key : held_key;
          }
          ranks[j][lane] = stays ? held : sinking, ranks[MOST_K][lane] = stays ? sinking : held;
        }
    }
    for (int lane = 0; lane < mg_min(LANES, end - first); lane++)
      for (int64_t j = 0; j < k; j++) mg_emit(a, rows[lane], j, n - (ranks[j][lane] & 0xFFFF));
  }
  return 0;
}

MG_INLINE T best_key(const T* x, int64_t stride, int64_t count, bool smallest) {
  T best = 0;
  for (int64_t i = 0; i < count; i++) {
    const T key = mg_key(x[i * stride], smallest);
    best = key > best ? key : best;
  }
  return best;
}

int topk_maxima(const Topk* a, int thread, int threads) {
  const int64_t total = a->rows * a->groups, size = (int64_t)1 << a->group_bits, inner = a->across ? a->rows : a->groups;
  int64_t task = mg_share(total, thread, threads), slow = task / inner, fast = task % inner, row = -1;
  const T* x = 0;
  for (const int64_t end = mg_share(total, thread + 1, threads); task < end; task++) {
    const int64_t group = a->across ? slow : fast, count = mg_min(size, a->n - group * size);
    if (row != (a->across ? fast : slow)) x = mg_row(a, row = a->across ? fast : slow).x;
    const T* first = x + group * size * a->stride;
    a->maxima[row * a->groups + group] =
        a->stride == 1 ? best_key(first, 1, count, a->smallest) : best_key(first, a->stride, count, a->smallest);
    if (++fast == inner) fast = 0, slow++;
  }
  return 0;
}

// Keys in the order of their indices: an array of them, the chosen groups of a row, or a whole row.
typedef struct {
  const Topk* a;
  const T *ready, *x;
  const int64_t* groups;
  int64_t count;
} Keys;

MG_INLINE int64_t index_at(const Keys* keys, int64_t place) {
  const int bits = keys->a->group_bits;
  return keys->groups ? keys->groups[place >> bits] << bits | (place & (((int64_t)1 << bits) - 1)) : place;
}

// `count` keys from `first`, which is a multiple of STAGED.
static const T* fetch(const Keys* keys, int64_t first, int64_t count, T* restrict staged) {
  if (keys->ready) return keys->ready + first;
  const int64_t run = keys->groups ? (int64_t)1 << keys->a->group_bits : count, stride = keys->a->stride;
  const bool smallest = keys->a->smallest;
  for (int64_t done = 0; done < count; done += run) {
    const T* x = keys->x + index_at(keys, first + done) * stride;
    const int64_t length = mg_min(run, count - done);
    if (first + done + 4 * run < keys->count)  // groups lie too far apart for the processor to see them coming
      for (int i = 0; i < 256 / (int)sizeof(T); i += 64 / sizeof(T)) __builtin_prefetch(keys->x + (index_at(keys, first + done + 4 * run) + i) * stride);
    if (stride == 1) for (int64_t i = 0; i < length; i++) staged[done + i] = mg_key(x[i], smallest);
    else for (int64_t i = 0; i < length; i++) staged[done + i] = mg_key(x[i * stride], smallest);
  }
  return staged;
}

MG_INLINE int64_t count_reaching(const Keys* keys, T guess, T* staged) {
  int64_t total = 0;
  for (int64_t first = 0; first < keys->count; first += STAGED) {
    const int count = mg_min(STAGED, keys->count - first);
    const T* found = keys->ready ? keys->ready + first : fetch(keys, first, count, staged);
    int reaching = 0;
    for (int i = 0; i < count; i++) reaching += found[i] >= guess;
    total += reaching;
  }
  return total;
}

// Stores the indices of the k best keys, in ascending order and `step` apart. It returns a key that they all reach,
// and is given one that k keys are `known` to reach. `room` is null, or holds all the keys.
static T choose(Keys keys, int64_t k, T known, T* room, int64_t* winners, int64_t step) {
  T staged[STAGED], floor = 0, lowest = -1, highest = 0;
  if (keys.count <= STAGED || room) keys.ready = fetch(&keys, 0, keys.count, keys.count <= STAGED ? staged : room);
  for (int64_t first = 0; first < keys.count; first += STAGED) {
    const int count = mg_min(STAGED, keys.count - first);
    const T* found = fetch(&keys, first, count, staged);
    for (int i = 0; i < count; i++) {
      lowest = found[i] < lowest ? found[i] : lowest;
      highest = found[i] > highest ? found[i] : highest;
    }
  }
  known = known > lowest ? known : lowest;
  if (known == highest) floor = highest;  // as in constant data
  int64_t ties = k;  // how many keys may equal the floor
  for (T bit = (T)1 << (KEY_BITS - 1); bit && k < keys.count && known < highest; bit >>= 1) {
    const T guess = floor | bit;
    const int64_t reaching = guess <= known ? k + 1 : guess > highest ? 0 : count_reaching(&keys, guess, staged);
    floor |= reaching >= k ? bit : 0;
    ties = reaching > k ? ties : reaching < k ? k - reaching : k;
    if (reaching == k) break;
  }
  for (int64_t first = 0, left = k; left; first += STAGED) {
    const int count = mg_min(STAGED, keys.count - first);
    const T* found = fetch(&keys, first, count, staged);
    for (int i = 0; i < count; i++)
      if (found[i] > floor || (found[i] == floor && ties-- > 0)) {
        *winners = index_at(&keys, first + i), winners += step;
        if (!--left) break;
      }
  }
  return floor;
}

// A slot has a key in its upper bits, counted from the lowest winner's, and n - index in the lower ones. So the larger
// slot comes first. If the keys lie too far apart to fit, their last bits are dropped, and x settles a draw.
typedef struct {
  const Topk* a;
  const T* x;
  uint64_t index_mask;
  int dropped;
} Order;

MG_INLINE T key_at(const Order* order, int64_t index) { return mg_key(order->x[index * order->a->stride], order->a->smallest); }
MG_INLINE int64_t index_in(const Order* order, uint64_t slot) { return order->a->n - (slot & order->index_mask); }

MG_INLINE bool comes_before(const Order* order, uint64_t one, uint64_t other) {
  if (!WIDE_RANKS || !order->dropped || (one ^ other) > order->index_mask) return one > other;
  const T key = key_at(order, index_in(order, one)), other_key = key_at(order, index_in(order, other));
  return key != other_key ? key > other_key : one > other;
}

// Quicksort. No two slots are equal, and pivots lie at scrambled places, so no order of the data is slow.
static void sort(const Order* order, uint64_t* slots, int64_t count, int64_t step) {
  while (count > FEW) {
    uint64_t *last = slots + (count - 1) * step, *picked = slots + mg_scramble(count + *slots) % count * step;
    const uint64_t pivot = *picked;
    *picked = *last;
    int64_t before = 0;
    for (int64_t i = 0; i < count - 1; i++) {
      const uint64_t slot = slots[i * step];
      slots[i * step] = slots[before * step];
      slots[before * step] = slot;
      before += comes_before(order, slot, pivot);
    }
    *last = slots[before * step];
    slots[before * step] = pivot;
    const int64_t after = count - before - 1;
    if (before < after) sort(order, slots, before, step), slots += (before + 1) * step, count = after;
    else sort(order, slots + (before + 1) * step, after, step), count = before;
  }
  uint64_t few[FEW];
  for (int i = 0; i < count; i++) few[i] = slots[i * step];
  for (int i = 0; i < count; i++) {
    int64_t place = 0;
    for (int j = 0; j < count; j++) place += comes_before(order, few[j], few[i]);
    slots[place * step] = few[i];
  }
}

int topk_pick(const Pick* pick, int thread, int threads) {
  const Topk* a = &pick->a;
  for (int64_t r = mg_share(a->rows, thread, threads), end = mg_share(a->rows, thread + 1, threads); r < end; r++) {
    const Row row = mg_row(a, r);
    Keys keys = {a, .x = row.x, .count = a->n};
    T known = 0;
    if (a->maxima) {
      int64_t* chosen = pick->chosen + r * a->k;
      known = choose((Keys){a, .ready = a->maxima + r * a->groups, .count = a->groups}, a->k, 0, 0, chosen, 1);
      const int64_t size = (int64_t)1 << a->group_bits;  // only the row's last group can be shorter
      keys.groups = chosen, keys.count = (a->k - 1) * size + mg_min(size, a->n - chosen[a->k - 1] * size);
    }
    choose(keys, a->k, known, thread < pick->threads ? pick->keys + thread * pick->room : 0, row.indices, a->step);

    Order order = {a, row.x, ((uint64_t)1 << a->index_bits) - 1, 0};
    uint64_t *slots = (uint64_t*)row.indices, lowest = WIDE_RANKS ? -1 : 0, highest = 0;
    for (int64_t j = 0; WIDE_RANKS && j < a->k; j++) {
      const uint64_t key = key_at(&order, slots[j * a->step]);
      lowest = key < lowest ? key : lowest, highest = key > highest ? key : highest;
    }
    while ((highest - lowest) >> order.dropped >> (64 - a->index_bits)) order.dropped++;
    for (uint64_t j = 0, *slot = slots; j < a->k; j++, slot += a->step)
      *slot = (key_at(&order, *slot) - lowest) >> order.dropped << a->index_bits | (a->n - *slot);
    sort(&order, slots, a->k, a->step);
    for (int64_t j = 0; j < a->k; j++) mg_emit(a, row, j, index_in(&order, slots[j * a->step]));
  }
  return 0;
}
