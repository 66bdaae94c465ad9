// Runs an eager kernel, or a segment of a compiled step, on one team of threads.
//
// Every kernel has the signature below. It is called once for each thread's share of the work, and a phase
// starts when the one before it is over. So a step enters C once, and starts threads once.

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

// OpenMP's own barrier makes a system call each time, and waits for every thread. This team waits only for the work.
// A thread does its own share of a phase, and then any share that nobody has begun, since its thread has no core.
typedef struct { _Alignas(64) int64_t count; } Counter;  // on a cache line of its own
typedef struct {
  Counter finished, sleepers;  // shares of all phases so far; threads
  Counter* begun;              // for each share, in how many phases
  int64_t failed;
  pthread_mutex_t lock;
  pthread_cond_t moved;
} Team;

typedef struct {
  const Task *first, *end;
  int64_t number;
  int shares;
} Phase;

#define READ(x) __atomic_load_n(&(x), __ATOMIC_SEQ_CST)
#define ADD(x, n) __atomic_add_fetch(&(x), n, __ATOMIC_SEQ_CST)

static bool is_over(Team* team, Phase phase) { return READ(team->finished.count) >= (phase.number + 1) * phase.shares; }

static void do_share(Team* team, Phase phase, int share) {
  if (READ(team->begun[share].count) != phase.number) return;
  if (!__sync_bool_compare_and_swap(&team->begun[share].count, phase.number, phase.number + 1)) return;
  for (const Task* task = phase.first; task < phase.end; task++)
    if (task->kernel(task->args, share, phase.shares)) __atomic_store_n(&team->failed, task->phase, __ATOMIC_SEQ_CST);
  if (ADD(team->finished.count, 1) % phase.shares == 0 && READ(team->sleepers.count)) {
    pthread_mutex_lock(&team->lock);
    pthread_cond_broadcast(&team->moved);
    pthread_mutex_unlock(&team->lock);
  }
}

static bool spin(Team* team, Phase phase) {
  for (int i = 0; i < 128; i++) {  // a few microseconds
    if (is_over(team, phase)) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
  }
  return false;
}

static void finish(Team* team, Phase phase, bool spins) {
  if (spin(team, phase)) return;
  for (int share = 0; share < phase.shares; share++) do_share(team, phase, share);
  for (int i = 0; spins && i < 128; i++) {
    if (spin(team, phase)) return;
    sched_yield();  // on a busy machine, the awaited thread may need this very core
  }
  pthread_mutex_lock(&team->lock);
  ADD(team->sleepers.count, 1);
  while (!is_over(team, phase)) pthread_cond_wait(&team->moved, &team->lock);
  ADD(team->sleepers.count, -1);
  pthread_mutex_unlock(&team->lock);
}

// Returns the phase that met a bad index, or INT64_MAX. Nothing after that phase runs.
int64_t mg_run(const Task* tasks, int64_t count, int threads, bool spins) {
  Counter begun[threads];
  memset(begun, 0, sizeof begun);
  Team team = {{0}, {0}, begun, INT64_MAX, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
#pragma omp parallel num_threads(threads) if (threads > 1)
  for (Phase phase = {tasks, tasks, 0, omp_get_num_threads()}; phase.first < tasks + count; phase.number++) {
    while (phase.end < tasks + count && phase.end->phase == phase.first->phase) phase.end++;
    do_share(&team, phase, omp_get_thread_num());
    if (phase.end < tasks + count) finish(&team, phase, spins);  // OpenMP waits for the last phase
    if (READ(team.failed) <= phase.first->phase) break;
    phase.first = phase.end;
  }
  return team.failed;
}
