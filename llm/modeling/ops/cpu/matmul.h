// output = scale * (a1 b1 + a2 b2 + ...) + bias, summed in fp32 and rounded once.
//
// A task computes one panel: TILE_COLUMNS columns of the output, for many rows. It packs those
// columns of each b, which then stay in the L2 cache while the rows of the a's stream past.
#pragma once

#include "tiles.h"

constexpr Index PANEL_WORDS = 1024, PANEL_ROWS = 1536, MAX_TERMS = MAX_PREFETCHED;
// Few rows, as in LoRA's gradients, read a panel so seldom that it pays to keep it in the L1 cache.
constexpr Index FEW_ROWS = 128, SHORT_PANEL_WORDS = 128;
// With fewer rows, as in decoding, packing the weights takes longer than multiplying them.
constexpr Index MIN_ROWS = 16;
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
    const Index depth = output.rows <= FEW_ROWS ? SHORT_PANEL_WORDS : PANEL_WORDS;
    for (Index filled = 0; term < count && filled < depth && width > 0;) {
      const Term& t = terms[term];
      Index words = smaller(t.words - word, depth - filled), start = word << pairs;
      Matrix b = t.b.part(start, smaller(words << pairs, t.b.rows - start), column, width);
      pass.pieces[pass.count++] = {&t, word, words, filled * TILE_COLUMNS, b};
      filled += words, word += words;
      if (word == t.words) term++, word = 0;
    }
    pass.next_term = term, pass.next_word = word;
    return pass;
  }

  template <int VECTORS, bool PAIRS>
  void panel(Index first_row, Index end_row, Index column, float* packed, float* sums) const {
    const Index width = smaller(TILE_COLUMNS, output.columns - column);
    const Matrix place = output.part(first_row, end_row - first_row, column, width);
    // A transposed output is first finished in `sums`.
    const bool is_transposed = output.column_stride != 1;
    const Matrix target = is_transposed ? matrix_of(sums, place.rows, width, TILE_COLUMNS) : place;
    float offsets[TILE_COLUMNS] = {};
    for (Index j = 0; bias.data && j < width; j += LANES)
      at(offsets + j) = load(bias, 0, column + j);
    Pass pass = pass_from(0, 0, column);
    for (bool is_first = true, is_last = false; !is_last; is_first = false) {
      is_last = pass.next_term == count;
      const Pass next = is_last ? pass_from(0, 0, column + TILE_COLUMNS)
                                : pass_from(pass.next_term, pass.next_word, column);
      Prefetcher ahead;
      for (Index i = 0; i < next.count; i++) ahead.add(next.pieces[i].b);
      Index turns = 0;  // at prefetching, in one tile
      for (Index i = 0; i < pass.count; i++) {
        pack(pass.pieces[i].b, PAIRS, packed + pass.pieces[i].place, TILE_COLUMNS);
        turns += divide_up(pass.pieces[i].words, WORDS_PER_TURN);
      }
      auto compute = [&](auto tile, Index row) ALWAYS_INLINE {
        // The next panel is fetched late, or the rows that stream past would evict it.
        const Index rows = end_row - row, turns_left = turns * divide_up(rows, TILE_ROWS);
        const Index lines = ahead.lines > turns_left ? divide_up(ahead.lines, turns_left) : 0;
        for (Index i = 0; i < pass.count; i++) {
          const Pass::Piece& piece = pass.pieces[i];
          tile.add(piece.term->left(row, piece.first_word), rows, piece.words, packed + piece.place,
                   TILE_COLUMNS, &ahead, lines);
        }
        float* kept = sums + (row - first_row) * TILE_COLUMNS;
        if (!is_first) tile.add(kept, TILE_COLUMNS, rows);
        if (is_last) finish(tile.sums, target.part(row - first_row, rows, 0, width), offsets);
        else tile.write_to(kept, TILE_COLUMNS, rows);
      };
      for (Index row = first_row; row < end_row; row += TILE_ROWS) {
        // LoRA's gradients have so few rows that a last tile of full height would show.
        if (VECTORS == TILE_VECTORS && end_row - row <= TILE_ROWS / 2)
          compute(Tile<TILE_ROWS / 2, VECTORS, PAIRS>(), row);
        else compute(Tile<TILE_ROWS, VECTORS, PAIRS>(), row);
      }
      pass = next;
    }
    if (is_transposed) write_transposed(sums, TILE_COLUMNS, place.transposed(), packed);
  }

  // Writes a tile to the output. One that is not whole vectors goes through `edge`.
  template <int ROWS, int VECTORS>
  ALWAYS_INLINE void finish(const Vector (&sums)[ROWS][VECTORS], const Matrix target,
                            const float* offsets) const {
    const Vector factor = broadcast(scale);
    const Index row_bytes = target.row_stride * (4 >> target.is_bf16);
    const bool is_whole = target.columns == VECTORS * LANES && VECTORS % 2 == 0;
    float edge[ROWS * TILE_COLUMNS];
    UNROLL for (int i = 0; i < ROWS; i++) {
      if (i >= target.rows) break;
      float* row = is_whole ? (float*)(target.data + i * row_bytes) : edge + i * TILE_COLUMNS;
      Vector results[VECTORS];
      UNROLL for (int j = 0; j < VECTORS; j++)
        results[j] = sums[i][j] * factor + at(offsets + j * LANES);
      const char* below = (char*)row + ROWS * row_bytes;
      if (is_whole && target.is_bf16) {
        UNROLL for (int j = 0; j < VECTORS / 2; j++) {
          __builtin_prefetch(below + 4 * LANES * j, 1);
          at(row + j * LANES) = rounded(results[2 * j], results[2 * j + 1]);
        }
      } else {
        UNROLL for (int j = 0; j < VECTORS; j++) {
          __builtin_prefetch(below + 4 * LANES * j, 1);
          at(row + j * LANES) = results[j];
        }
      }
    }
    for (Index i = 0; !is_whole && i < smaller(ROWS, target.rows); i++)
      for (Index j = 0; j < target.columns; j += LANES)
        store(target, i, j, at(edge + i * TILE_COLUMNS + j));
  }
};

// This is checked here, since in Python it would cost a small product more than its arithmetic.
static bool is_supported(const Matrix* m, Index count) {
  const Matrix& output = m[0];
  const bool is_weight_gradient = m[2].column_stride != 1;
  if (count > MAX_TERMS || (output.rows < MIN_ROWS && !is_weight_gradient)) return false;
  auto is_contiguous = [](const Matrix& x) { return x.row_stride == 1 || x.column_stride == 1; };
  for (Index i = 0; i < count; i++) {
    const Matrix &a = m[2 + 2 * i], &b = m[3 + 2 * i];
    if (a.rows != output.rows || a.columns != b.rows || b.columns != output.columns) return false;
    if (a.is_bf16 != m[2].is_bf16 || !is_contiguous(a) || !is_contiguous(b)) return false;
  }
  return output.column_stride == 1 || (output.row_stride == 1 && output.rows <= FEW_ROWS);
}

// The matrices are the output, the bias, and each term's a and b. The a's set the precision.
extern "C" int matmul(const Matrix* m, int threads, Index count, float scale) try {
  if (!is_supported(m, count)) return DECLINED;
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
    float* packed = scratch + omp_get_thread_num() * own_size;
    float* sums = packed + PANEL_WORDS * TILE_COLUMNS;
#pragma omp for schedule(static) nowait
    for (Index task = 0; task < tasks; task++) {
      Index row = task / panels * height, column = task % panels * TILE_COLUMNS;
      with_vectors_for(job.output.columns - column, [&](auto vectors) {
        with_pairs(job.pairs, [&](auto pairs) {
          job.panel<vectors, pairs>(row, smaller(row + height, rows), column, packed, sums);
        });
      });
    }
  }
  return DONE;
} catch (const std::bad_alloc&) {
  return OUT_OF_MEMORY;
}
