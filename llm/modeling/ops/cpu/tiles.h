// The multiplication of small matrices, on which both matmul and attention are built.
//
// It works on 32-bit words. A word is one fp32 number or, with `pairs`, two bf16 numbers that are
// neighbours along the dimension that is summed over. The CPU multiplies such a pair in one step.
#pragma once

#include "vectors.h"

// A tile's sums stay in registers: 24 of AVX-512's 32, or 12 of AVX2's 16.
constexpr Index TILE_ROWS = 6, TILE_VECTORS = LANES / 4, TILE_COLUMNS = TILE_VECTORS * LANES;

INLINE Index words_in(Index count, bool pairs) { return pairs ? divide_up(count, 2) : count; }

// LANES words along a contiguous row, starting at word `first`.
INLINE Vector words_along(const Matrix& m, Index row, Index first, bool pairs) {
#ifdef __AVX512BF16__
  Index column = 2 * first;
  if (pairs && m.is_bf16 && column + 2 * LANES <= m.columns)
    return at((float*)m.address(row, column));
  if (pairs) return (Vector)_mm512_cvtne2ps_pbh(load(m, row, column + LANES), load(m, row, column));
#endif
  return load(m, row, first);
}

// Pairs up two rows of LANES numbers.
INLINE Vector pairs_of(Vector even, Vector odd, bool are_rounded) {
#ifdef __AVX512BF16__
  if (!are_rounded) {
    Integers interleaved = lane_numbers() | (lane_numbers() + LANES) << 16;
    __m512i halves = (__m512i)_mm512_cvtne2ps_pbh(odd, even);
    return (Vector)_mm512_permutexvar_epi16((__m512i)interleaved, halves);
  }
#endif
  return (Vector)((Integers)even >> 16 | (Integers)odd);
}

// The two kinds of `pack`. Their dtypes are constants, which takes the branches out of the loops.
template <bool PAIRS, bool IS_BF16>
static void pack_rows(Matrix source, float* packed, Index stride) {
  source.is_bf16 = IS_BF16, source.column_stride = 1;
  for (Index row = 0; row < source.rows; row += 1 + PAIRS, packed += stride)
    for (Index column = 0; column < source.columns; column += LANES) {
      Vector even = load(source, row, column);
      Vector odd = PAIRS && row + 1 < source.rows ? load(source, row + 1, column) : Vector{};
      at(packed + column) = PAIRS ? pairs_of(even, odd, IS_BF16) : even;
    }
}

template <bool PAIRS, bool IS_BF16>
static void pack_columns(Matrix source, float* packed, Index stride) {
  Matrix lines = source.transposed();
  lines.is_bf16 = IS_BF16, lines.column_stride = 1;
  const Index words = words_in(lines.columns, PAIRS);
  for (Index line = 0; line < lines.rows; line += LANES)
    for (Index word = 0; word < words; word += LANES) {
      Vector square[LANES];
      if (line + LANES <= lines.rows && (word + LANES) << PAIRS <= lines.columns) {
        const Matrix whole = lines.part(line, LANES, word << PAIRS, LANES << PAIRS);
        UNROLL for (int i = 0; i < LANES; i++) square[i] = words_along(whole, i, 0, PAIRS);
      } else {
        Vector edge[LANES];
        for (Index i = 0; i < LANES; i++)
          edge[i] = line + i < lines.rows ? words_along(lines, line + i, word, PAIRS) : Vector{};
        UNROLL for (int i = 0; i < LANES; i++) square[i] = edge[i];
      }
      transpose(square);
      UNROLL for (int i = 0; i < LANES; i++)
        if (word + i < words) at(packed + (word + i) * stride + line) = square[i];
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

template <int VECTORS, bool PAIRS>
static void multiply_tile(const Words& a, Index rows, Index words, const float* b, Index b_stride,
                          float* c, Index c_stride, bool adds) {
  Vector sums[TILE_ROWS][VECTORS];
  const float* a_rows[TILE_ROWS];
  UNROLL for (int i = 0; i < TILE_ROWS; i++) {
    Index row = smaller(i, rows - 1);  // a tile that is not full repeats its last row
    a_rows[i] = a.data + row * a.row_stride;
    UNROLL for (int j = 0; j < VECTORS; j++)
      sums[i][j] = adds ? at(c + row * c_stride + j * LANES) : Vector{};
  }
  const Index step = a.word_stride, next_tile = TILE_ROWS * a.row_stride;
  for (Index word = 0, offset = 0; word < words; word++, offset += step, b += b_stride) {
    if (word % 16 == 0) {
      UNROLL for (int i = 0; i < TILE_ROWS; i++) __builtin_prefetch(a_rows[i] + offset + next_tile);
    }
    UNROLL for (int i = 0; i < TILE_ROWS; i++) {
      Vector left = (Vector)(Integers{} + *(const uint32_t*)(a_rows[i] + offset));
      UNROLL for (int j = 0; j < VECTORS; j++)
        sums[i][j] = multiply_add<PAIRS>(sums[i][j], left, at(b + j * LANES));
    }
  }
  UNROLL for (int i = 0; i < TILE_ROWS; i++) {
    if (i >= rows) break;
    UNROLL for (int j = 0; j < VECTORS; j++) at(c + i * c_stride + j * LANES) = sums[i][j];
  }
}

// c = a b, or c += a b. `b` is packed, and the fp32 rows of `c` have room for whole vectors.
static void multiply(const Words& a, const float* b, Index b_stride, Index words, bool pairs,
                     const Matrix& c, bool adds) {
  static constexpr decltype(&multiply_tile<1, false>) tiles[][2] = {
      {multiply_tile<1, false>, multiply_tile<1, true>},
      {multiply_tile<2, false>, multiply_tile<2, true>},
#ifdef __AVX512F__
      {multiply_tile<3, false>, multiply_tile<3, true>},
      {multiply_tile<4, false>, multiply_tile<4, true>},
#endif
  };
  for (Index column = 0; column < c.columns; column += TILE_COLUMNS) {
    auto tile = tiles[smaller(divide_up(c.columns - column, LANES), TILE_VECTORS) - 1][pairs];
    for (Index row = 0; row < c.rows; row += TILE_ROWS)
      tile(a.from(row, 0), c.rows - row, words, b + column, b_stride,
           (float*)c.address(row, column), c.row_stride, adds);
  }
}
