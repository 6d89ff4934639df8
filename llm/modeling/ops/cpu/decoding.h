// Attention from one new token of each request. It reads the KV cache's slots where they are, so
// nothing is gathered or padded, and a request never touches another's keys.
#pragma once

#include "vectors.h"

struct Decoding {
  // `query` and `output` are [requests, heads * size]. `cache` is [slots, 2 * key heads * size].
  Matrix query, cache, output;
  Index size, key_heads, group;
  float scale;

  // One head of the cache, for LANES tokens from `first` on. Past the end, it repeats the last.
  void find(Matrix* rows, const Index* slots, Index length, Index first, Index head) const {
    for (Index t = 0; t < LANES; t++) {
      rows[t] = cache.part(slots[smaller(first + t, length - 1)], 1, head * size, size);
      const char* next = cache.address(slots[smaller(first + t + LANES, length - 1)], head * size);
      for (Index byte = 0; byte < size << (2 - cache.is_bf16); byte += 64)
        __builtin_prefetch(next + byte);
    }
  }

  // The query heads of one key head. `scratch` holds their weights, and then their sums.
  void attend(Index request, Index head, const Index* slots, Index length, float* scratch) const {
    const Index width = round_up(length, LANES), padded = round_up(size, LANES);
    float *weights = scratch, *sums = scratch + group * width;
    Matrix rows[LANES];
    for (Index first = 0; first < length; first += LANES) {
      find(rows, slots, length, first, head);
      for (Index g = 0; g < group; g++) {
        const Matrix own = query.part(request, 1, (head * group + g) * size, size);
        Vector dots[LANES] = {}, scores = {};
        for (Index j = 0; j < size; j += LANES) {
          const Vector q = load(own, 0, j);
          UNROLL for (Index t = 0; t < LANES; t++) dots[t] += q * load(rows[t], 0, j);
        }
        transpose(dots);
        UNROLL for (Index t = 0; t < LANES; t++) scores += dots[t];
        at(weights + g * width + first) = scores * scale;
      }
    }
    for (Index g = 0; g < group; g++) softmax(weights + g * width, length, width);

    memset(sums, 0, 4 * group * padded);
    for (Index first = 0; first < length; first += LANES) {
      find(rows, slots, length, first, key_heads + head);
      for (Index j = 0; j < size; j += LANES) {
        Vector values[LANES];
        UNROLL for (Index t = 0; t < LANES; t++) values[t] = load(rows[t], 0, j);
        for (Index g = 0; g < group; g++) {
          Vector sum = {};
          UNROLL for (Index t = 0; t < LANES; t++) sum += weights[g * width + first + t] * values[t];
          at(sums + g * padded + j) += sum;
        }
      }
    }
    for (Index g = 0; g < group; g++)
      for (Index j = 0; j < size; j += LANES)
        store(output.part(request, 1, (head * group + g) * size, size), 0, j,
              at(sums + g * padded + j));
  }

  // In place. The entries from `length` to `width` become 0.
  static void softmax(float* scores, Index length, Index width) {
    for (Index t = length; t < width; t++) scores[t] = -INFINITE;
    Vector peaks = at(scores), totals = {};
    for (Index t = LANES; t < width; t += LANES) peaks = larger(peaks, at(scores + t));
    float peak = peaks[0];
    for (Index lane = 1; lane < LANES; lane++) peak = peaks[lane] > peak ? peaks[lane] : peak;
    for (Index t = 0; t < width; t += LANES)
      totals += at(scores + t) = exponential(at(scores + t) - peak);
    const float inverse = 1 / sum_of(totals);
    for (Index t = 0; t < width; t += LANES) at(scores + t) *= inverse;
  }
};

// Request r attends to slots[starts[r]] up to slots[starts[r + 1]], which are at least one.
extern "C" int decoding_attention(const Matrix* m, int threads, const Index* slots,
                                  const Index* starts, Index size, float scale) try {
  const Index key_heads = m[1].columns / (2 * size), group = m[0].columns / (key_heads * size);
  const Decoding job{m[0], m[1], m[2], size, key_heads, group, scale};
  Index longest = 0;
  for (Index r = 0; r < job.query.rows; r++)
    if (starts[r + 1] - starts[r] > longest) longest = starts[r + 1] - starts[r];
  const Index own_size = group * (round_up(longest, LANES) + round_up(size, LANES));
  Buffer scratch;
  scratch.reserve(threads * own_size);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Index task = 0; task < job.query.rows * key_heads; task++) {
    const Index r = task / key_heads;
    job.attend(r, task % key_heads, slots + starts[r], starts[r + 1] - starts[r],
               scratch.data + omp_get_thread_num() * own_size);
  }
  return DONE;
} catch (const std::bad_alloc&) {
  return OUT_OF_MEMORY;
}
