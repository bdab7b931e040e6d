// Row look-ups. An id outside [0, table_rows) belongs to another rank and reads as zeros.
#include "bfloat16.h"
#include "parallel.h"

namespace fleetx {

FLEETX_KERNEL fleetx_embedding_forward(const void* table, Index is_bfloat16, const Index* ids, float* y, Index rows,
                                       Index table_rows, Index width) {
  for_each_row(rows, [&](Index row) {
    if (ids[row] >= 0 && ids[row] < table_rows) {
      with_values(table, is_bfloat16, [&](auto values) { convert(values + ids[row] * width, y + row * width, width); });
    } else {
      std::fill_n(y + row * width, width, 0.0f);
    }
  });
}

// Each task owns a range of the table, so repeated ids are added in order and without locks.
FLEETX_KERNEL fleetx_embedding_backward(const float* dy, const Index* ids, float* d_table,
                                        Index accumulate, Index rows, Index table_rows, Index width) {
  const Index tasks = 4 * thread_count;
  parallel_for(tasks, [&](Index task) {
    const Index start = table_rows * task / tasks, stop = table_rows * (task + 1) / tasks;
    if (!accumulate) std::fill(d_table + start * width, d_table + stop * width, 0.0f);
    for (Index row = 0; row < rows; ++row) {
      if (ids[row] < start || ids[row] >= stop) continue;
      for_each_vector(width, [&](Index i, auto count) {
        add_to(d_table + ids[row] * width + i, load(dy + row * width + i, count), count);
      });
    }
  });
}

}  // namespace fleetx
