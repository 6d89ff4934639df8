// Flash attention over a tree of segments, with grouped heads and a sliding window.
//
// Scores are held as [keys, queries], so that each lane of a vector is one query's softmax.
#pragma once

#include "tiles.h"

constexpr Index BLOCK = 64, SQUARE = BLOCK * BLOCK;

// Up to BLOCK tokens of one segment. Following `previous` leads through all that they attend to.
struct Block {
  Index start, length, position, previous;
};

// Its matrices are [tokens, heads * size], but `log_sums` is [heads, tokens].
struct Attention {
  Matrix query, key, value, output, log_sums;
  const Block* blocks;
  Index count, size, window;
  float scale;

  const bool pairs = query.is_bf16;
  const Index heads = query.columns / size, key_heads = key.columns / size;
  const Index group = heads / key_heads, past = key.rows - query.rows;
  const Index size_words = words_in(size, pairs), padded = round_up(size, LANES);
  // The floats in one head of one block.
  const Index slab = BLOCK * padded;

  Matrix keys_of(const Matrix& m, const Block& b, Index head) const {
    return m.part(b.start, b.length, head * size, size);
  }
  Matrix queries_of(const Matrix& m, const Block& b, Index head) const {
    return m.part(b.start - past, b.length, head * size, size);
  }
  // The next block that the queries see after block `index`, or -1.
  Index before(Index index, const Block& queries) const {
    bool is_in_window = queries.position - blocks[index].position + 1 < window;
    return is_in_window ? blocks[index].previous : -1;
  }
  // Scales the scores of one key for LANES queries, and hides those that must not see it.
  Vector masked(Vector scores, Index first_distance) const {
    Integers distances = lane_numbers() + uint32_t(first_distance);  // a negative one is huge
    return distances < uint32_t(window) ? scores * scale : broadcast(-INFINITE);
  }
  // To [key heads, blocks, slab]. All threads of a parallel region must call it.
  void pack_blocks(const Matrix& m, float* packed) const {
#pragma omp for
    for (Index i = 0; i < key_heads * count; i++)
      pack(keys_of(m, blocks[i % count], i / count), pairs, packed + i * slab, padded);
  }
  // Writes [size, queries] out as [queries, size].
  void write_transposed(float* source, const Matrix target, float* spare) const {
    pack(matrix_of(source, size, target.rows, BLOCK).transposed(), false, spare, padded);
    for (Index row = 0; row < target.rows; row++)
      for (Index j = 0; j < size; j += LANES) store(target, row, j, at(spare + row * padded + j));
  }
  // sums[size, queries] += packed_block' weights[keys, queries]
  void add_weighted(const float* packed_block, const Matrix& weights, float* sums,
                    float* spare) const {
    if (pairs) pack(weights, true, spare, BLOCK);
    multiply({packed_block, 1, padded}, pairs ? spare : (float*)weights.data, BLOCK,
             words_in(weights.rows, pairs), pairs, matrix_of(sums, size, weights.columns, BLOCK),
             true);
  }

  void forward(Index index, Index head, const float* values, float* scratch) const {
    const Block& own = blocks[index];
    float *queries = scratch, *sums = queries + slab, *scores = sums + slab;
    float *spare = scores + SQUARE, highest[BLOCK], total[BLOCK] = {};
    for (float& each : highest) each = -1e38f;  // finite, since -inf minus it must not be NaN
    memset(sums, 0, 4 * slab);
    pack(queries_of(query, own, head).transposed(), pairs, queries, BLOCK);
    for (Index other = index; other >= 0; other = before(other, own)) {
      const Block& keys = blocks[other];
      const Matrix weights = matrix_of(scores, keys.length, own.length, BLOCK);
      multiply(words_of(keys_of(key, keys, head / group)), queries, BLOCK, size_words, pairs,
               weights, false);
      for (Index q = 0; q < own.length; q += LANES) {
        Vector top = at(highest + q), added = {};
        for (Index k = 0; k < weights.rows; k++) {
          Vector& score = at(scores + k * BLOCK + q);
          score = masked(score, own.position + q - keys.position - k);
          top = larger(score, top);
        }
        for (Index k = 0; k < weights.rows; k++) {
          Vector& score = at(scores + k * BLOCK + q);
          added += score = exponential(score - top);
        }
        Vector decay = exponential(at(highest + q) - top);
        at(highest + q) = top, at(total + q) = at(total + q) * decay + added;
        for (Index j = 0; j < size; j++) at(sums + j * BLOCK + q) *= decay;
      }
      add_weighted(values + (head / group * count + other) * slab, weights, sums, spare);
    }
    for (Index q = 0; q < own.length; q += LANES) {
      Vector inverse = 1.f / at(total + q);
      for (Index j = 0; j < size; j++) at(sums + j * BLOCK + q) *= inverse;
    }
    write_transposed(sums, queries_of(output, own, head), queries);
    float* log_sum = (float*)log_sums.address(head, own.start - past);
    for (Index q = 0; q < own.length; q++) log_sum[q] = highest[q] + __builtin_logf(total[q]);
  }

  // sums[keys, size] += weights[keys, queries] packed_block. It overwrites the weights.
  void add_to_keys(const Matrix& weights, const float* packed_block, float* sums) const {
    const Index words = words_in(weights.columns, pairs);
    for (Index k = 0; pairs && k < weights.rows; k++)
      for (Index word = 0; word < words; word += LANES)
        at((float*)weights.address(k, word)) = words_along(weights, k, word, true);
    multiply(words_of(weights), packed_block, padded, words, pairs,
             matrix_of(sums, weights.rows, size, padded), true);
  }

  // Writes the gradient of one block of queries, and adds to those of one head's keys and values.
  void backward(Index index, Index head, const Matrix& grad, const Matrix& grad_query,
                const float* packed_keys, float* key_sums, float* value_sums, float* scratch) const {
    const Block& own = blocks[index];
    float *queries = scratch, *grads = queries + slab, *query_rows = grads + slab;
    float *grad_rows = query_rows + slab, *sums = grad_rows + slab, *scores = sums + slab;
    float *slopes = scores + SQUARE, *spare = slopes + SQUARE;
    const Matrix own_query = queries_of(query, own, head), own_grad = queries_of(grad, own, head);
    const Matrix own_output = queries_of(output, own, head);
    pack(own_query.transposed(), pairs, queries, BLOCK), pack(own_query, pairs, query_rows, padded);
    pack(own_grad.transposed(), pairs, grads, BLOCK), pack(own_grad, pairs, grad_rows, padded);
    memset(sums, 0, 4 * slab);
    float log_sum[BLOCK] = {}, mean_slope[BLOCK] = {};
    memcpy(log_sum, log_sums.address(head, own.start - past), 4 * own.length);
    for (Index q = 0; q < own.length; q++) {
      Vector dot = {};
      for (Index j = 0; j < size; j += LANES) dot += load(own_grad, q, j) * load(own_output, q, j);
      mean_slope[q] = sum_of(dot);
    }
    for (Index other = index; other >= 0; other = before(other, own)) {
      const Block& keys = blocks[other];
      const Matrix weights = matrix_of(scores, keys.length, own.length, BLOCK);
      const Matrix grad_scores = matrix_of(slopes, keys.length, own.length, BLOCK);
      multiply(words_of(keys_of(key, keys, head / group)), queries, BLOCK, size_words, pairs,
               weights, false);
      multiply(words_of(keys_of(value, keys, head / group)), grads, BLOCK, size_words, pairs,
               grad_scores, false);
      for (Index q = 0; q < own.length; q += LANES)
        for (Index k = 0; k < weights.rows; k++) {
          Vector &score = at(scores + k * BLOCK + q), &slope = at(slopes + k * BLOCK + q);
          score = exponential(masked(score, own.position + q - keys.position - k) - at(log_sum + q));
          slope = score * (slope - at(mean_slope + q)) * scale;
        }
      add_weighted(packed_keys + (head / group * count + other) * slab, grad_scores, sums, spare);
      add_to_keys(grad_scores, query_rows, key_sums + keys.start * padded);
      add_to_keys(weights, grad_rows, value_sums + keys.start * padded);
    }
    write_transposed(sums, queries_of(grad_query, own, head), queries);
  }
};

// The matrices are those of `Attention`, in its order.
extern "C" int attention(const Matrix* m, int threads, const Block* blocks, Index count, Index size,
                         Index window, float scale) try {
  const Attention job{m[0], m[1], m[2], m[3], m[4], blocks, count, size, window, scale};
  const Index own_size = 2 * job.slab + 2 * SQUARE;
  Buffer values, scratch;
  values.reserve(job.key_heads * count * job.slab), scratch.reserve(threads * own_size);
#pragma omp parallel num_threads(threads)
  {
    job.pack_blocks(job.value, values.data);
#pragma omp for schedule(dynamic) nowait
    for (Index task = 0; task < job.heads * count; task++)
      if (blocks[task % count].start >= job.past)
        job.forward(task % count, task / count, values.data,
                    scratch.data + omp_get_thread_num() * own_size);
  }
  return 0;
} catch (const std::bad_alloc&) {
  return 1;
}

// After those come the gradients of the output, the queries, the keys and the values.
extern "C" int attention_backward(const Matrix* m, int threads, const Block* blocks, Index count,
                                  Index size, Index window, float scale) try {
  const Attention job{m[0], m[1], m[2], m[3], m[4], blocks, count, size, window, scale};
  // A key head's queries are dealt to several tasks. Each has sums of its own, and those are added
  // in a fixed order, so the result does not depend on which thread is faster.
  const Index parts = threads > 1 ? divide_up(2 * threads, job.key_heads) : 1;
  const Index own_size = 5 * job.slab + 3 * SQUARE, sums_size = job.key.rows * job.padded;
  Buffer keys, sums, scratch;
  keys.reserve(job.key_heads * count * job.slab), scratch.reserve(threads * own_size);
  sums.reserve(job.key_heads * parts * 2 * sums_size);
#pragma omp parallel num_threads(threads)
  {
    job.pack_blocks(job.key, keys.data);
#pragma omp for schedule(dynamic)
    for (Index task = 0; task < job.key_heads * parts; task++) {
      float* own = sums.data + task * 2 * sums_size;
      memset(own, 0, 4 * 2 * sums_size);
      for (Index i = task % parts; i < count * job.group; i += parts)
        if (blocks[i / job.group].start >= job.past)
          job.backward(i / job.group, task / parts * job.group + i % job.group, m[5], m[6],
                       keys.data, own, own + sums_size,
                       scratch.data + omp_get_thread_num() * own_size);
    }
#pragma omp for nowait
    for (Index row = 0; row < job.key.rows; row++)
      for (Index head = 0; head < job.key_heads; head++)
        for (Index kind = 0; kind < 2; kind++) {
          const Matrix target = m[7 + kind].part(row, 1, head * size, size);
          const float* first = sums.data + (head * parts * 2 + kind) * sums_size + row * job.padded;
          for (Index j = 0; j < size; j += LANES) {
            Vector sum = {};
            for (Index part = 0; part < parts; part++) sum += at(first + part * 2 * sums_size + j);
            store(target, 0, j, sum);
          }
        }
  }
  return 0;
} catch (const std::bad_alloc&) {
  return 1;
}
