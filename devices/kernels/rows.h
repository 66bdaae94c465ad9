// take_rows, put_rows and add_rows, on contiguous operands. The ids have passed check_index. T is what add_rows sums.

typedef struct {
  const void* table;  // [count, a row]; add_rows may have none
  const void* rows;   // [id_count, a row]; null for take_rows
  const int64_t* ids;
  void* out;
  int64_t count, id_count, row_bytes;
} Rows;
