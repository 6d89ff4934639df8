// Fetches matrices into the L2 cache, a few lines at a time, so that no arithmetic waits for it.
#pragma once

#include "vectors.h"

constexpr Index MAX_PREFETCHED = 8;

struct Prefetcher {
  Matrix matrices[MAX_PREFETCHED];
  Index count = 0, lines = 0;
  // The matrix to start next, and the place in the current one.
  Index index = 0, rows_left = 0, row_bytes = 0, stride_bytes = 0;
  const char *next = nullptr, *row_end = nullptr;

  void add(const Matrix& m) {
    const Matrix& added = matrices[count++] = m.column_stride == 1 ? m : m.transposed();
    lines += added.rows * divide_up(added.columns * (4 >> m.is_bf16), 64);
  }
  ALWAYS_INLINE void fetch(Index wanted) {
    for (wanted = smaller(wanted, lines), lines -= wanted; wanted; wanted--, next += 64) {
      if (next >= row_end) {
        if (rows_left) {
          row_end += stride_bytes;
        } else {
          const Matrix& m = matrices[index++];
          rows_left = m.rows, row_bytes = m.columns * (4 >> m.is_bf16);
          stride_bytes = m.row_stride * (4 >> m.is_bf16), row_end = m.data + row_bytes;
        }
        rows_left--, next = row_end - row_bytes;
      }
      __builtin_prefetch(next, 0, 2);
    }
  }
};
