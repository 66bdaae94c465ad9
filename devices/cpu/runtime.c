// Runs an eager kernel, or a segment of a compiled step, on one team of threads, and holds the row routines.
//
// Every kernel has the signature below. All threads call it, each does its share, and a barrier separates
// phases. So a step enters C once, and starts threads once.

#include <pthread.h>
#include <sched.h>
#ifdef _OPENMP
#include <omp.h>
#else
static int omp_get_thread_num(void) { return 0; }
static int omp_get_num_threads(void) { return 1; }
#endif

typedef int (*Kernel)(const int64_t* args, int thread, int threads);  // returns nonzero for a bad index
typedef struct {
  Kernel kernel;
  const int64_t* args;
  int64_t phase;  // tasks of one phase do not depend on each other
} Task;

// OpenMP's own barrier makes a system call each time. This one spins, and makes one only if a thread fell asleep.
typedef struct {
  _Alignas(64) int64_t arrivals;  // at all barriers so far
  _Alignas(64) int sleepers;
  pthread_mutex_t lock;
  pthread_cond_t opened;
} Barrier;

#define READ(x) __atomic_load_n(&(x), __ATOMIC_SEQ_CST)
#define ADD(x, n) __atomic_add_fetch(&(x), n, __ATOMIC_SEQ_CST)
enum { SPINS = 1 << 14 };  // a millisecond or so

static void meet(Barrier* b, int64_t arrivals, bool spins) {
  if (ADD(b->arrivals, 1) == arrivals) {
    if (!READ(b->sleepers)) return;
    pthread_mutex_lock(&b->lock);
    pthread_cond_broadcast(&b->opened);
    pthread_mutex_unlock(&b->lock);
    return;
  }
  for (int i = 1; spins && i < SPINS; i++) {
    if (READ(b->arrivals) >= arrivals) return;
    if (i % 128 == 0) sched_yield();  // on a busy machine, the awaited thread may need this very core
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
  }
  pthread_mutex_lock(&b->lock);
  ADD(b->sleepers, 1);
  while (READ(b->arrivals) < arrivals) pthread_cond_wait(&b->opened, &b->lock);
  ADD(b->sleepers, -1);
  pthread_mutex_unlock(&b->lock);
}

// Returns the phase that met a bad index, or INT64_MAX. Nothing after that phase runs.
int64_t mg_run(const Task* tasks, int64_t count, int team, bool spins) {
  Barrier barrier = {.lock = PTHREAD_MUTEX_INITIALIZER, .opened = PTHREAD_COND_INITIALIZER};
  int64_t failed = INT64_MAX;
#pragma omp parallel num_threads(team) if (team > 1)
  {
    const int thread = omp_get_thread_num(), threads = omp_get_num_threads();
    for (int64_t i = 0, arrivals = 0; i < count; i++) {
      if (tasks[i].kernel(tasks[i].args, thread, threads)) __atomic_store_n(&failed, tasks[i].phase, __ATOMIC_RELAXED);
      if (i + 1 < count && tasks[i + 1].phase != tasks[i].phase) {
        if (threads > 1) meet(&barrier, arrivals += threads, spins);
        // A fast thread may already have failed in the next phase; all must still meet at its barrier.
        if (__atomic_load_n(&failed, __ATOMIC_RELAXED) <= tasks[i].phase) break;
      }
    }
  }
  return failed;
}

// out[i] = table[ids[i]]. args: table, ids, out, number of ids, bytes in a row. Threads share the ids.
int mg_take_rows(const int64_t* args, int thread, int threads) {
  const char* table = (const char*)args[0];
  const int64_t *ids = (const int64_t*)args[1], count = args[3], bytes = args[4];
  char* out = (char*)args[2];
  for (int64_t i = mg_share(count, thread, threads), end = mg_share(count, thread + 1, threads); i < end; i++)
    memcpy(out + i * bytes, table + ids[i] * bytes, bytes);
  return 0;
}

// table = 0; table[ids[i]] += rows[i]. args: rows, ids, table, number of ids, row width, rows in the table.
// Each thread owns some rows of the table and scans all the ids, so the sums have a fixed order.
#define MG_ADD_ROWS(NAME, T)                                                                              \
  int NAME(const int64_t* args, int thread, int threads) {                                                \
    const T* restrict rows = (const T*)args[0];                                                           \
    T* restrict table = (T*)args[2];                                                                      \
    const int64_t *ids = (const int64_t*)args[1], count = args[3], width = args[4];                       \
    const int64_t first = mg_share(args[5], thread, threads), end = mg_share(args[5], thread + 1, threads); \
    memset(table + first * width, 0, (end - first) * width * sizeof(T));                                  \
    for (int64_t i = 0; i < count; i++)                                                                   \
      if (ids[i] >= first && ids[i] < end)                                                                \
        for (int64_t j = 0; j < width; j++) table[ids[i] * width + j] += rows[i * width + j];             \
    return 0;                                                                                             \
  }
MG_ADD_ROWS(mg_add_rows_float32, float)
MG_ADD_ROWS(mg_add_rows_float64, double)
