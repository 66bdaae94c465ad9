// The instructions of Hopper (an H100 or H200) that matmul.cu is built from. Each helper here is one or two of them.

#include "tensor_cores.cuh"

// ---- Barriers in shared memory ----

// A barrier opens once enough threads have arrived and all expected bytes have landed. Then it starts over.
MG_INLINE void set_up(int barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

MG_INLINE void arrive(int barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

MG_INLINE void arrive_expecting(int barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}

// The blocks of a cluster run side by side, and can reach each other's shared memory.
MG_INLINE void arrive_in_block(int barrier, int block) {
  asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at]; }"
               ::"r"(shared_address(barrier)), "r"(block) : "memory");
}

// Until the barrier has opened for this time, counted from 0. For a time of -1 there is no wait.
MG_INLINE void wait(int barrier, int time) {
  for (uint32_t is_open = 0; !is_open;)
    asm volatile("{ .reg .pred open; mbarrier.try_wait.parity.shared::cta.b64 open, [%1], %2; selp.b32 %0, 1, 0, open; }"
                 : "=r"(is_open) : "r"(shared_address(barrier)), "r"(time & 1) : "memory");
}

MG_INLINE void synchronize_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// ---- The copy engine (TMA) ----

// It moves a *box* of 64 x 64 elements between a matrix and shared memory. Beyond the matrix's edges it reads zeros
// and writes nothing. The driver describes the matrix in a Map.
struct alignas(64) Map { char opaque[128]; };
constexpr int BOX = 64, LINE_BYTES = 128, BOX_BYTES = BOX * LINE_BYTES;

// Where an element lies in a box. The pieces of a line trade places, so that those of a column fall in different banks.
MG_INLINE int in_box(int line, int element) { return line * LINE_BYTES + ((element / 8 ^ line % 8) * 16) + element % 8 * 2; }

// With several BLOCKS, the box goes to the same place in each of the cluster's, and is read only once.
template <int BLOCKS>
MG_INLINE void start_loading(int to, const Map& from, int line, int element, int barrier) {
#define COPY "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define OPERANDS "r"(shared_address(to)), "l"(&from), "r"(element), "r"(line), "r"(shared_address(barrier))
  if (BLOCKS == 1) asm volatile(COPY " [%0], [%1, {%2, %3}], [%4];" ::OPERANDS : "memory");
  else asm volatile(COPY ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::OPERANDS, "h"((uint16_t)((1 << BLOCKS) - 1)) : "memory");
}

MG_INLINE void start_storing(const Map& to, int line, int element, int from) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
               ::"l"(&to), "r"(element), "r"(line), "r"(shared_address(from)) : "memory");
}

// Afterwards the boxes that this thread is storing may be overwritten.
MG_INLINE void wait_for_stores() { asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory"); }

MG_INLINE void fetch_map(const Map& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// ---- The tensor cores (wgmma) ----

// A warpgroup multiplies 64 x 16 elements by 16 x WIDTH, both in boxes.
// An operand's lines run along the sum, or else across it. `step` says which 16 terms of the box's 64 are meant.
MG_INLINE uint64_t describe(int boxes, bool runs_across, int step) {
  const uint32_t start = (shared_address(boxes) & 0x3FFFF) / 16 + step * (runs_across ? LINE_BYTES : 2);
  return start | (runs_across ? BOX_BYTES / 16 : 1) << 16 | (uint64_t)(8 * LINE_BYTES / 16) << 32 | 1ull << 62;
}

// A warp rounds 16 x 16 sums and stores them. Each thread has eight of them, and names where half of a row goes.
MG_INLINE void store_sums(int to, const float* sums) {
  uint32_t pairs[4];
  EACH(i, 4, 1) pairs[i] = rounded_pair(sums[2 * i], sums[2 * i + 1]);
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(shared_address(to)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
}

// All warpgroups start with equally many registers for each thread. One may take those that another gives up.
template <int COUNT, int BEFORE>
MG_INLINE void use_registers() {
  if constexpr (COUNT < BEFORE) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
  if constexpr (COUNT > BEFORE) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
