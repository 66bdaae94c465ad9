// Picking, placing and adding rows by number.

#include "rows.h"

// out[i] = table[ids[i]]. Threads share the ids.
int take_rows(const Rows* a, int thread, int threads) {
  const int64_t bytes = a->row_bytes, end = mg_share(a->id_count, thread + 1, threads);
  for (int64_t i = mg_share(a->id_count, thread, threads); i < end; i++)
    memcpy((char*)a->out + i * bytes, (const char*)a->table + a->ids[i] * bytes, bytes);
  return 0;
}

// out = table; out[ids[i]] = rows[i]. out may be the table itself.
// Each thread owns some of its rows and scans all the ids, so the last of equal ids wins.
int put_rows(const Rows* a, int thread, int threads) {
  const int64_t first = mg_share(a->count, thread, threads), end = mg_share(a->count, thread + 1, threads);
  const int64_t *ids = a->ids, count = a->id_count, bytes = a->row_bytes;
  const char *table = a->table, *rows = a->rows;
  char* out = a->out;
  if (out != table) memcpy(out + first * bytes, table + first * bytes, (end - first) * bytes);
  for (int64_t i = 0; i < count; i++)
    if (ids[i] >= first && ids[i] < end) memcpy(out + ids[i] * bytes, rows + i * bytes, bytes);
  return 0;
}

// out = table, or 0 if there is none; out[ids[i]] += rows[i]. Threads share the work as above, so the sums have a fixed order.
int add_rows(const Rows* a, int thread, int threads) {
  const int64_t first = mg_share(a->count, thread, threads), end = mg_share(a->count, thread + 1, threads);
  const int64_t *ids = a->ids, count = a->id_count, width = a->row_bytes / sizeof(T);
  const T* restrict rows = a->rows;
  T* restrict out = a->out;
  if (a->table) memcpy(out + first * width, (const T*)a->table + first * width, (end - first) * a->row_bytes);
  else memset(out + first * width, 0, (end - first) * a->row_bytes);
  for (int64_t i = 0; i < count; i++)
    if (ids[i] >= first && ids[i] < end)
      for (int64_t j = 0; j < width; j++) out[ids[i] * width + j] += rows[i * width + j];
  return 0;
}
