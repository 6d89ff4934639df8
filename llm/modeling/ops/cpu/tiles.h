// The multiplication of small matrices, on which both matmul and attention are built.
//
// It works on 32-bit words. A word is one fp32 number or, with `pairs`, two bf16 numbers that are
// neighbours along the dimension that is summed over. The CPU multiplies such a pair in one step.
#pragma once

#include <type_traits>

#include "prefetch.h"

// A tile's sums stay in registers: 24 of AVX-512's 32, or 12 of AVX2's 16.
constexpr Index TILE_ROWS = 6, TILE_VECTORS = LANES / 4, TILE_COLUMNS = TILE_VECTORS * LANES;
// A tile takes a turn at prefetching whenever its rows reach a new cache line.
constexpr Index WORDS_PER_TURN = 16;

INLINE Index words_in(Index count, bool pairs) { return pairs ? divide_up(count, 2) : count; }

// Rounds 2 * LANES numbers to bf16, in their order.
INLINE Vector rounded(Vector first, Vector second) {
#ifdef __AVX512BF16__
  return (Vector)_mm512_cvtne2ps_pbh(second, first);
#endif
  __builtin_unreachable();
}

// Rounds two rows of LANES numbers to bf16, and pairs them up.
INLINE Vector pairs_of(Vector even, Vector odd) {
#ifdef __AVX512BF16__
  Integers interleaved = lane_numbers() | (lane_numbers() + LANES) << 16;
  return (Vector)_mm512_permutexvar_epi16((__m512i)interleaved, (__m512i)rounded(even, odd));
#endif
  __builtin_unreachable();
}

// Pairs up two rows of bf16, 2 * LANES columns at a time. Returns how many columns it has done.
INLINE Index interleave(const char* even, const char* odd, Index columns, float* packed) {
  Index column = 0;
#ifdef __AVX512BF16__
  const Integers low = lane_numbers() | (lane_numbers() + 2 * LANES) << 16;
  const Integers high = low + (LANES | LANES << 16);
  for (; column + 2 * LANES <= columns; column += 2 * LANES) {
    __m512i a = _mm512_loadu_si512(even + 2 * column), b = _mm512_loadu_si512(odd + 2 * column);
    at(packed + column) = (Vector)_mm512_permutex2var_epi16(a, (__m512i)low, b);
    at(packed + column + LANES) = (Vector)_mm512_permutex2var_epi16(a, (__m512i)high, b);
  }
#endif
  return column;
}

// The two kinds of `pack`. Their dtypes are constants, which takes the branches out of the loops.
template <bool PAIRS, bool IS_BF16>
static void pack_rows(const Matrix& given, float* packed, Index stride) {
  const Matrix source{given.data, given.rows, given.columns, given.row_stride, 1, IS_BF16};
  for (Index row = 0; row < source.rows; row += 1 + PAIRS, packed += stride) {
    const bool has_odd = PAIRS && row + 1 < source.rows;
    Index column = 0;
    if (IS_BF16 && has_odd)
      column =
          interleave(source.address(row, 0), source.address(row + 1, 0), source.columns, packed);
    for (; column < source.columns; column += LANES) {
      Vector even = load(source, row, column);
      Vector odd = has_odd ? load(source, row + 1, column) : Vector{};
      at(packed + column) = PAIRS ? pairs_of(even, odd) : even;
    }
  }
}

// LANES words of a contiguous row that has them all.
template <bool PAIRS, bool IS_BF16>
INLINE Vector words_at(const char* address) {
  if (PAIRS && !IS_BF16) return rounded(at((float*)address), at((float*)address + LANES));
  return read(address, IS_BF16 && !PAIRS);
}

template <bool PAIRS, bool IS_BF16>
static void pack_columns(const Matrix& source, float* packed, Index stride) {
  const Matrix lines{source.data, source.columns, source.rows, source.column_stride, 1, IS_BF16};
  const Index words = words_in(lines.columns, PAIRS),
              line_bytes = lines.row_stride * (4 >> IS_BF16);
  for (Index line = 0; line < lines.rows; line += LANES)
    for (Index word = 0; word < words; word += LANES) {
      const Index column = word << PAIRS, count = lines.rows - line;
      const char* address = lines.address(line, column);
      float* target = packed + word * stride + line;
      Vector square[LANES];
      if (column + (LANES << PAIRS) <= lines.columns) {
        UNROLL for (int i = 0; i < LANES; i++, address += line_bytes)
          square[i] = i < count ? words_at<PAIRS, IS_BF16>(address) : Vector{};
        transpose(square);
        UNROLL for (int i = 0; i < LANES; i++, target += stride) at(target) = square[i];
        continue;
      }
      Vector edge[LANES] = {};
      for (Index i = 0; i < smaller(count, LANES); i++) {
        Vector first = load(lines, line + i, column);
        edge[i] = PAIRS ? rounded(first, load(lines, line + i, column + LANES)) : first;
      }
      transpose(edge);
      for (Index i = 0; i < smaller(words - word, LANES); i++) at(target + i * stride) = edge[i];
    }
}

// Copies [depth, columns] to [words, columns], with zeros up to a whole vector. It converts the
// dtype on the way. Either the rows or the columns of `source` must be contiguous.
static void pack(const Matrix& source, bool pairs, float* packed, Index stride) {
  static constexpr decltype(&pack_rows<false, false>) kinds[2][2][2] = {
      {{pack_columns<false, false>, pack_columns<false, true>},
       {pack_columns<true, false>, pack_columns<true, true>}},
      {{pack_rows<false, false>, pack_rows<false, true>},
       {pack_rows<true, false>, pack_rows<true, true>}},
  };
  kinds[source.column_stride == 1][pairs][source.is_bf16](source, packed, stride);
}

// Writes the transpose of fp32 `source`. `spare` must hold the target, with rows of whole vectors.
static void write_transposed(float* source, Index stride, const Matrix target, float* spare) {
  const Index padded = round_up(target.columns, LANES);
  pack(matrix_of(source, target.columns, target.rows, stride).transposed(), false, spare, padded);
  for (Index row = 0; row < target.rows; row++)
    for (Index j = 0; j < target.columns; j += LANES)
      store(target, row, j, at(spare + row * padded + j));
}

// The left operand of a product, as [rows, words]. It need not be packed.
struct Words {
  const float* data;
  Index row_stride, word_stride;

  Words from(Index row, Index word) const {
    return {data + row * row_stride + word * word_stride, row_stride, word_stride};
  }
};

// A matrix with contiguous rows, in place. In bf16, its stride must be even.
INLINE Words words_of(const Matrix& m) { return {(float*)m.data, m.row_stride >> m.is_bf16, 1}; }

template <bool PAIRS>
INLINE Vector multiply_add(Vector sum, Vector a, Vector b) {
#ifdef __AVX512BF16__
  if (PAIRS) return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#endif
  return sum + a * b;
}

// Sums of products, in registers. With fewer than ROWS rows, it repeats the last.
template <int ROWS, int VECTORS, bool PAIRS>
struct Tile {
  Vector sums[ROWS][VECTORS];

  ALWAYS_INLINE Tile() {
    UNROLL for (int i = 0; i < ROWS; i++)
      UNROLL for (int j = 0; j < VECTORS; j++) sums[i][j] = Vector{};
  }
  // At each turn, it fetches the next tile's rows of `a`, and so many `lines` from `ahead`.
  ALWAYS_INLINE void add(const Words a, Index rows, Index words, const float* b, Index b_stride,
                         Prefetcher* ahead = nullptr, Index lines = 0) {
    const float* a_rows[ROWS];
    UNROLL for (int i = 0; i < ROWS; i++) a_rows[i] = a.data + smaller(i, rows - 1) * a.row_stride;
    const Index step = a.word_stride, next_tile = ROWS * a.row_stride;
    for (Index word = 0, offset = 0; word < words; word++, offset += step, b += b_stride) {
      if (ahead && __builtin_expect(word % WORDS_PER_TURN == 0, 0)) {
        UNROLL for (int i = 0; i < ROWS; i++) __builtin_prefetch(a_rows[i] + offset + next_tile);
        if (lines) ahead->fetch(lines);
      }
      UNROLL for (int i = 0; i < ROWS; i++) {
        Vector left = (Vector)(Integers{} + *(const uint32_t*)(a_rows[i] + offset));
        UNROLL for (int j = 0; j < VECTORS; j++)
          sums[i][j] = multiply_add<PAIRS>(sums[i][j], left, at(b + j * LANES));
      }
    }
  }
  // Adds fp32 rows. Doing this last lets the arithmetic start without waiting for them.
  ALWAYS_INLINE void add(const float* c, Index stride, Index rows) {
    UNROLL for (int i = 0; i < ROWS; i++)
      UNROLL for (int j = 0; j < VECTORS; j++)
        sums[i][j] += at(c + smaller(i, rows - 1) * stride + j * LANES);
  }
  ALWAYS_INLINE void write_to(float* c, Index stride, Index rows) const {
    UNROLL for (int i = 0; i < ROWS; i++) {
      if (i >= rows) break;
      UNROLL for (int j = 0; j < VECTORS; j++) at(c + i * stride + j * LANES) = sums[i][j];
    }
  }
};

// Calls `function` with `pairs` as a constant.
template <class Function>
INLINE void with_pairs(bool pairs, Function function) {
  if constexpr (HAS_BF16)
    if (pairs) return function(std::true_type());
  function(std::false_type());
}

// Calls `function` with a constant: the number of a tile's vectors that these columns need.
template <int VECTORS = TILE_VECTORS, class Function>
INLINE void with_vectors_for(Index columns, Function function) {
  if constexpr (VECTORS > 1)
    if (columns <= (VECTORS - 1) * LANES) return with_vectors_for<VECTORS - 1>(columns, function);
  function(std::integral_constant<int, VECTORS>());
}

// c = a b, or c += a b. `b` is packed, and the fp32 rows of `c` have room for whole vectors.
template <bool PAIRS>
static void multiply(const Words a, const float* b, Index b_stride, Index words, const Matrix c,
                     bool adds) {
  for (Index column = 0; column < c.columns; column += TILE_COLUMNS)
    with_vectors_for(c.columns - column, [&](auto vectors) {
      for (Index row = 0; row < c.rows; row += TILE_ROWS) {
        float* target = (float*)c.data + row * c.row_stride + column;
        Tile<TILE_ROWS, vectors, PAIRS> tile;
        tile.add(a.from(row, 0), c.rows - row, words, b + column, b_stride);
        if (adds) tile.add(target, c.row_stride, c.rows - row);
        tile.write_to(target, c.row_stride, c.rows - row);
      }
    });
}
