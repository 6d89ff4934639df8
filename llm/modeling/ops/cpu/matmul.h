// output = scale * (a1 b1 + a2 b2 + ...) + bias, summed in fp32 and rounded once.
//
// A task computes one panel: TILE_COLUMNS columns of the output, for many rows. It packs those
// columns of each b, which then stay in the L2 cache while the rows of the a's stream past.
#pragma once

#include "tiles.h"

constexpr Index PANEL_WORDS = 1024, PANEL_ROWS = 1536, MAX_TERMS = 8;
// An `a` that cannot be read in place is packed in strips of whole tiles and whole vectors.
constexpr Index STRIP_ROWS = 48;

struct Term {
  Matrix a, b;
  Index words;
  float* strips;  // [strips, words, STRIP_ROWS], or null if `a` is read in place

  Words left(Index row, Index word) const {
    if (!strips) return words_of(a).from(row, word);
    Index within = row % STRIP_ROWS;
    return Words{strips + (row - within) * words, 1, STRIP_ROWS}.from(within, word);
  }
};

// Fetches matrices into the L2 cache, a few lines at a time, so that no arithmetic waits for it.
struct Prefetcher {
  Matrix matrices[MAX_TERMS];
  Index count = 0, lines = 0, index = 0, row = 0, byte = 0;

  void add(const Matrix& m) {
    const Matrix& added = matrices[count++] = m.column_stride == 1 ? m : m.transposed();
    lines += added.rows * divide_up(added.columns * (4 >> m.is_bf16), 64);
  }
  void fetch(Index wanted) {
    while (wanted > 0 && index < count) {
      const Matrix& m = matrices[index];
      const char* start = m.address(row, 0);
      const Index end = m.columns * (4 >> m.is_bf16), stop = smaller(end, byte + 64 * wanted);
      Index next = byte;
      for (; next < stop; next += 64, wanted--) __builtin_prefetch(start + next, 0, 2);
      byte = next < end ? next : 0;
      if (!byte && ++row == m.rows) row = 0, index++;
    }
  }
};

// As many words of the terms as a panel holds. A deeper product takes several passes.
struct Pass {
  struct Piece {
    const Term* term;
    Index first_word, words, place;
    Matrix b;
  } pieces[MAX_TERMS];
  Index count, next_term, next_word;
};

struct Matmul {
  Matrix output, bias;
  float scale;
  bool pairs;
  Index count;
  Term terms[MAX_TERMS];

  Pass pass_from(Index term, Index word, Index column) const {
    Pass pass;
    pass.count = 0;
    const Index width = smaller(TILE_COLUMNS, output.columns - column);
    for (Index filled = 0; term < count && filled < PANEL_WORDS && width > 0;) {
      const Term& t = terms[term];
      Index words = smaller(t.words - word, PANEL_WORDS - filled), start = word << pairs;
      Matrix b = t.b.part(start, smaller(words << pairs, t.b.rows - start), column, width);
      pass.pieces[pass.count++] = {&t, word, words, filled * TILE_COLUMNS, b};
      filled += words, word += words;
      if (word == t.words) term++, word = 0;
    }
    pass.next_term = term, pass.next_word = word;
    return pass;
  }

  void panel(Index first_row, Index end_row, Index column, float* packed, float* sums) const {
    const Index width = smaller(TILE_COLUMNS, output.columns - column);
    Pass pass = pass_from(0, 0, column);
    for (bool is_first = true, is_last = false; !is_last; is_first = false) {
      is_last = pass.next_term == count;
      const Pass next = is_last ? pass_from(0, 0, column + TILE_COLUMNS)
                                : pass_from(pass.next_term, pass.next_word, column);
      Prefetcher ahead;
      for (Index i = 0; i < next.count; i++) ahead.add(next.pieces[i].b);
      const Index lines_per_tile = divide_up(ahead.lines * TILE_ROWS, end_row - first_row);
      for (Index i = 0; i < pass.count; i++)
        pack(pass.pieces[i].b, pairs, packed + pass.pieces[i].place, TILE_COLUMNS);
      for (Index row = first_row; row < end_row; row += TILE_ROWS) {
        float* tile = sums + (is_first && is_last ? 0 : row - first_row) * TILE_COLUMNS;
        Matrix c = matrix_of(tile, smaller(TILE_ROWS, end_row - row), width, TILE_COLUMNS);
        ahead.fetch(lines_per_tile);
        for (Index i = 0; i < pass.count; i++) {
          const Pass::Piece& piece = pass.pieces[i];
          multiply(piece.term->left(row, piece.first_word), packed + piece.place, TILE_COLUMNS,
                   piece.words, pairs, c, i || !is_first);
        }
        if (is_last) finish(tile, output.part(row, c.rows, column, width), column);
      }
      pass = next;
    }
  }

  void finish(const float* tile, const Matrix target, Index column) const {
    for (Index j = 0; j < target.columns; j += LANES) {
      Vector offset = bias.data ? load(bias, 0, column + j) : Vector{};
      for (Index i = 0; i < target.rows; i++) {
        __builtin_prefetch(target.address(i + TILE_ROWS, j), 1);
        store(target, i, j, at(tile + i * TILE_COLUMNS + j) * scale + offset);
      }
    }
  }
};

// The matrices are the output, the bias, and each term's a and b. The a's set the precision.
extern "C" int matmul(const Matrix* m, int threads, Index count, float scale) try {
  Matmul job{m[0], m[1], scale, bool(m[2].is_bf16), count};
  const Index rows = job.output.rows, strips = divide_up(rows, STRIP_ROWS);
  Index starts[MAX_TERMS + 1] = {};
  for (Index i = 0; i < count; i++) {
    const Matrix& a = m[2 + 2 * i];
    job.terms[i] = {a, m[3 + 2 * i], words_in(a.columns, job.pairs)};
    bool is_in_place = a.column_stride == 1 && !(job.pairs && (a.row_stride | a.columns) % 2);
    starts[i + 1] = starts[i] + (is_in_place ? 0 : strips * STRIP_ROWS * job.terms[i].words);
  }
  // Rows are divided only as far as the threads need it, because each task packs its panel anew.
  const Index panels = divide_up(job.output.columns, TILE_COLUMNS);
  Index parts = threads > 1 ? smaller(divide_up(6 * threads, panels), divide_up(strips, 2)) : 1;
  if (parts * PANEL_ROWS < rows) parts = divide_up(rows, PANEL_ROWS);
  const Index height = round_up(divide_up(rows, parts), TILE_ROWS);
  const Index tasks = divide_up(rows, height) * panels;
  const Index own_size = (PANEL_WORDS + PANEL_ROWS) * TILE_COLUMNS;
  Buffer packed_a;
  packed_a.reserve(starts[count]);
  for (Index i = 0; i < count; i++)
    if (starts[i + 1] > starts[i]) job.terms[i].strips = packed_a.data + starts[i];
  // Kept between calls, since fresh memory would cost a small product more than its arithmetic.
  static thread_local Buffer kept;
  float* scratch = kept.reserve(threads * own_size);

#pragma omp parallel num_threads(threads)
  {
    for (Index i = 0; i < count; i++) {
      const Term& t = job.terms[i];
      if (!t.strips) continue;
      // A few words of every strip at a time, which reads a transposed `a` in memory order.
#pragma omp for
      for (Index word = 0; word < t.words; word += LANES) {
        Index start = word << job.pairs, depth = smaller(LANES << job.pairs, t.a.columns - start);
        Prefetcher ahead;
        if (Index rest = t.a.columns - start - depth)
          ahead.add(t.a.part(0, rows, start + depth, smaller(depth, rest)));
        for (Index row = 0; row < rows; row += STRIP_ROWS) {
          Matrix piece = t.a.part(row, smaller(STRIP_ROWS, rows - row), start, depth);
          ahead.fetch(divide_up(ahead.lines, strips));
          float* place = t.strips + row * t.words + word * STRIP_ROWS;
          pack(piece.transposed(), job.pairs, place, STRIP_ROWS);
        }
      }
    }
    float* own = scratch + omp_get_thread_num() * own_size;
#pragma omp for schedule(static) nowait
    for (Index task = 0; task < tasks; task++) {
      Index row = task / panels * height, column = task % panels * TILE_COLUMNS;
      job.panel(row, smaller(row + height, rows), column, own, own + PANEL_WORDS * TILE_COLUMNS);
    }
  }
  return 0;
} catch (const std::bad_alloc&) {
  return 1;
}
