// Vectors of fp32 on AVX2 or AVX-512, and matrices that are read and written through them.
#pragma once

#include <immintrin.h>
#include <omp.h>

#include <cstdint>
#include <cstring>
#include <new>

#define ALWAYS_INLINE __attribute__((always_inline))
#define INLINE static inline ALWAYS_INLINE
#define RARE static __attribute__((noinline, cold))
#define UNROLL _Pragma("GCC unroll 16")

using Index = int64_t;

#ifdef __AVX512F__
constexpr Index LANES = 16;
#else
constexpr Index LANES = 8;
#endif

#ifdef __AVX512BF16__
constexpr bool HAS_BF16 = true;
#else
constexpr bool HAS_BF16 = false;
#endif

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t Integers __attribute__((vector_size(4 * LANES), aligned(4)));

// What a kernel returns.
enum Status { DONE, OUT_OF_MEMORY, DECLINED };

constexpr float INFINITE = __builtin_inff(), LOG2_E = 1.44269504f;

INLINE Index smaller(Index a, Index b) { return a < b ? a : b; }
INLINE Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
INLINE Index round_up(Index a, Index b) { return divide_up(a, b) * b; }

INLINE Vector& at(float* address) { return *(Vector*)address; }
INLINE Vector at(const float* address) { return *(const Vector*)address; }
INLINE Vector broadcast(float x) { return x - Vector{}; }
INLINE Vector larger(Vector a, Vector b) { return a > b ? a : b; }

INLINE Integers lane_numbers() {
  static const uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return *(const Integers*)numbers;
}

INLINE float sum_of(Vector x) {
  UNROLL for (uint32_t step = LANES / 2; step; step /= 2)
    x += __builtin_shuffle(x, lane_numbers() ^ step);
  return x[0];
}

// 2^x, for an x below 127. It keeps NaN, and gives 0 below -92, since denormal numbers are slow.
// For a result that will be rounded to bf16, a shorter series is enough: its error is 6e-5.
INLINE Vector power_of_two(Vector x, bool for_bf16 = false) {
  const float shift = 12582912 + 127;  // adding 1.5 * 2^23 rounds to an integer
  Vector shifted = x + shift, r = x - (shifted - shift), series = broadcast(9.61812911e-3f);
  if (!for_bf16) series += (r * 1.54035304e-4f + 1.33335581e-3f) * r;
  series = (((series * r + 5.55041087e-2f) * r + 0.240226507f) * r + 0.693147181f) * r + 1.f;
  return x < -92.f ? Vector{} : series * (Vector)((Integers)shifted << 23);
}

INLINE Vector exponential(Vector x, bool for_bf16 = false) {
  return power_of_two(x * LOG2_E, for_bf16);
}

// Transposes a square of LANES vectors, by interleaving its two halves log2(LANES) times.
INLINE void transpose(Vector* rows) {
  Integers low = lane_numbers() / 2 + lane_numbers() % 2 * LANES, high = low + LANES / 2;
  UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
    Vector mixed[LANES];
    UNROLL for (int i = 0; i < LANES / 2; i++) {
      mixed[2 * i] = __builtin_shuffle(rows[i], rows[i + LANES / 2], low);
      mixed[2 * i + 1] = __builtin_shuffle(rows[i], rows[i + LANES / 2], high);
    }
    UNROLL for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
  }
}

// A tensor of fp32 or bf16, as library.py describes it. Strides count elements.
struct Matrix {
  char* data;
  Index rows, columns, row_stride, column_stride, is_bf16;

  char* address(Index row, Index column) const {
    return data + (row * row_stride + column * column_stride) * (4 >> is_bf16);
  }
  Matrix part(Index row, Index height, Index column, Index width) const {
    return {address(row, column), height, width, row_stride, column_stride, is_bf16};
  }
  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride, is_bf16}; }
};

INLINE Matrix matrix_of(float* data, Index rows, Index columns, Index stride) {
  return {(char*)data, rows, columns, stride, 1, false};
}

INLINE Vector read(const void* address, bool is_bf16) {
#ifdef __AVX512BF16__
  if (is_bf16)
    return (Vector)((Integers)_mm512_cvtepu16_epi32(*(const __m256i_u*)address) << 16);
#endif
  return at((const float*)address);
}

INLINE void write(void* address, bool is_bf16, Vector x) {
#ifdef __AVX512BF16__
  if (is_bf16) return _mm256_storeu_si256((__m256i_u*)address, (__m256i)_mm512_cvtneps_pbh(x));
#endif
  at((float*)address) = x;
}

#ifdef __AVX512F__
INLINE __mmask16 first_lanes(Index count) { return count > 0 ? (1 << count) - 1 : 0; }

INLINE Vector read_part(const void* address, bool is_bf16, Index count) {
  if (!is_bf16) return _mm512_maskz_loadu_ps(first_lanes(count), address);
  __m256i halves = _mm256_maskz_loadu_epi16(first_lanes(count), address);
  return read(&halves, true);
}
#else
RARE Vector read_part(const void* address, bool is_bf16, Index count) {
  Vector copy = {};
  if (count > 0) memcpy(&copy, address, count * (is_bf16 ? 2 : 4));
  return read(&copy, is_bf16);
}
#endif

RARE void write_part(void* address, bool is_bf16, Index count, Vector x) {
  write(&x, is_bf16, x);
  if (count > 0) memcpy(address, &x, count * (is_bf16 ? 2 : 4));
}

// `load` and `store` take LANES columns of a contiguous row. Past its end, they read 0 and write
// nothing.
INLINE Vector load(const Matrix& m, Index row, Index column) {
  const char* address = m.address(row, 0) + (column << (2 - m.is_bf16));
  if (column + LANES <= m.columns) return read(address, m.is_bf16);
  return read_part(address, m.is_bf16, m.columns - column);
}

INLINE void store(const Matrix& m, Index row, Index column, Vector x) {
  char* address = m.address(row, 0) + (column << (2 - m.is_bf16));
  if (column + LANES <= m.columns) write(address, m.is_bf16, x);
  else write_part(address, m.is_bf16, m.columns - column, x);
}

// Uninitialized scratch memory. Reserve it outside parallel regions, which cannot throw.
struct Buffer {
  float* data = nullptr;
  Index size = 0;

  float* reserve(Index floats) {
    if (floats <= size) return data;
    float* grown = (float*)operator new(4 * floats, std::align_val_t(64));
    operator delete(data, std::align_val_t(64));
    size = floats;
    return data = grown;
  }
  ~Buffer() { operator delete(data, std::align_val_t(64)); }
};
