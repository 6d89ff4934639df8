// Flash attention over a tree of segments, with grouped heads and a sliding window.
//
// Scores are held as [keys, queries], so that each lane of a vector is one query's softmax.
#pragma once

#include <initializer_list>

#include "prefetch.h"
#include "tiles.h"

constexpr Index BLOCK = 64, SQUARE = BLOCK * BLOCK;

// Up to BLOCK tokens of one segment. Following `previous` leads through all that they attend to.
struct Block {
  Index start, length, position, previous;
};

// Its matrices are [tokens, heads * size], but `log_sums` is [heads, tokens], over `scale`.
// Scores are scaled only after a maximum is subtracted, so that none can round to above it.
template <bool PAIRS>
struct Attention {
  Matrix query, key, value, output, log_sums;
  const Block* blocks;
  Index count, size, window;
  float scale;

  const float log2_scale = scale * LOG2_E;
  const Index heads = query.columns / size, key_heads = key.columns / size;
  const Index group = heads / key_heads, past = key.rows - query.rows;
  const Index size_words = words_in(size, PAIRS), padded = round_up(size, LANES);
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
  // [keys, queries]: the unscaled scores, with -inf where a query must not see a key.
  void score(const Block& own, const Block& keys, Index key_head, const float* queries,
             float* scores) const {
    multiply<PAIRS>(words_of(keys_of(key, keys, key_head)), queries, BLOCK, size_words,
                    matrix_of(scores, keys.length, own.length, BLOCK), false);
    const Index distance = own.position - keys.position;
    if (distance < keys.length || distance + own.length > window)
      for (Index k = 0; k < keys.length; k++)
        for (Index q = 0; q < own.length; q += LANES) {
          Integers distances = lane_numbers() + uint32_t(distance + q - k);  // huge if negative
          Vector& each = at(scores + k * BLOCK + q);
          each = distances < uint32_t(window) ? each : broadcast(-INFINITE);
        }
    // Keys are then taken two at a time.
    for (Index q = 0; keys.length % 2 && q < own.length; q += LANES)
      at(scores + keys.length * BLOCK + q) = broadcast(-INFINITE);
  }
  // To [key heads, blocks, slab]. All threads of a parallel region must call it.
  void pack_blocks(const Matrix& m, float* packed) const {
#pragma omp for
    for (Index i = 0; i < key_heads * count; i++)
      pack(keys_of(m, blocks[i % count], i / count), PAIRS, packed + i * slab, padded);
  }
  // Writes LANES queries of keys `k` and `k + 1`, packed as the right operand of a product.
  static void put_two_keys(float* packed, Index k, Index q, Vector even, Vector odd) {
    if (PAIRS) at(packed + k / 2 * BLOCK + q) = pairs_of(even, odd);
    else at(packed + k * BLOCK + q) = even, at(packed + (k + 1) * BLOCK + q) = odd;
  }
  // sums[size, queries] = packed_block' weights[keys, queries], or with `adds`, += that.
  void weigh(const float* packed_block, const float* weights, const Block& keys, const Block& own,
             float* sums, bool adds) const {
    multiply<PAIRS>({packed_block, 1, padded}, weights, BLOCK, words_in(keys.length, PAIRS),
                    matrix_of(sums, size, own.length, BLOCK), adds);
  }

  void forward(Index index, Index head, const float* values, float* scratch,
               Prefetcher ahead) const {
    const Block& own = blocks[index];
    float *queries = scratch, *sums = queries + slab, *scores = sums + slab;
    float highest[BLOCK], total[BLOCK] = {};
    const Vector factor = broadcast(log2_scale);
    for (float& each : highest) each = -1e38f;  // finite, since -inf minus it must not be NaN
    pack(queries_of(query, own, head).transposed(), PAIRS, queries, BLOCK);
    for (Index other = index; other >= 0; other = before(other, own)) {
      const Block keys = blocks[other];
      score(own, keys, head / group, queries, scores);
      for (Index q = 0; q < own.length; q += LANES) {
        ahead.fetch(32);
        Vector tops[2] = {broadcast(-INFINITE), broadcast(-INFINITE)}, added = {};
        for (Index k = 0; k < keys.length; k += 2) {
          tops[0] = larger(at(scores + k * BLOCK + q), tops[0]);
          tops[1] = larger(at(scores + (k + 1) * BLOCK + q), tops[1]);
        }
        const Vector top = larger(larger(tops[0], tops[1]), at(highest + q));
        for (Index k = 0; k < keys.length; k += 2) {
          Vector even = power_of_two((at(scores + k * BLOCK + q) - top) * factor, PAIRS);
          Vector odd = power_of_two((at(scores + (k + 1) * BLOCK + q) - top) * factor, PAIRS);
          added += even + odd;
          put_two_keys(scores, k, q, even, odd);
        }
        Vector decay = power_of_two((at(highest + q) - top) * factor);
        at(highest + q) = top, at(total + q) = at(total + q) * decay + added;
        if (other != index)
          for (Index j = 0; j < size; j++) at(sums + j * BLOCK + q) *= decay;
      }
      weigh(values + (head / group * count + other) * slab, scores, keys, own, sums,
            other != index);
    }
    for (Index q = 0; q < own.length; q += LANES) {
      Vector inverse = 1.f / at(total + q);
      for (Index j = 0; j < size; j++) at(sums + j * BLOCK + q) *= inverse;
    }
    write_transposed(sums, BLOCK, queries_of(output, own, head), queries);
    float* log_sum = (float*)log_sums.address(head, own.start - past);
    for (Index q = 0; q < own.length; q++)
      log_sum[q] = highest[q] + __builtin_logf(total[q]) / scale;
  }

  // Writes the gradient of one block of queries, and adds to those of one head's keys and values.
  void backward(Index index, Index head, const Matrix& grad, const Matrix& grad_query,
                const float* packed_keys, float* key_sums, float* value_sums, float* scratch,
                Prefetcher ahead) const {
    const Block own = blocks[index];
    float *queries = scratch, *grads = queries + slab, *query_rows = grads + slab;
    float *grad_rows = query_rows + slab, *sums = grad_rows + slab, *scores = sums + slab;
    // In fp32, the slopes are their own packed form.
    float *slopes = scores + SQUARE, *packed_slopes = PAIRS ? slopes + SQUARE : slopes;
    const Matrix own_query = queries_of(query, own, head), own_grad = queries_of(grad, own, head);
    const Matrix own_output = queries_of(output, own, head);
    pack(own_query.transposed(), PAIRS, queries, BLOCK), pack(own_query, PAIRS, query_rows, padded);
    pack(own_grad.transposed(), PAIRS, grads, BLOCK), pack(own_grad, PAIRS, grad_rows, padded);
    float log_sum[BLOCK] = {}, mean_slope[BLOCK] = {};
    memcpy(log_sum, log_sums.address(head, own.start - past), 4 * own.length);
    for (Index q = 0; q < own.length; q++) {
      Vector dot = {};
      for (Index j = 0; j < size; j += LANES) dot += load(own_grad, q, j) * load(own_output, q, j);
      mean_slope[q] = sum_of(dot) * scale;
    }
    const Vector factor = broadcast(log2_scale), slope_factor = broadcast(scale);
    for (Index other = index; other >= 0; other = before(other, own)) {
      const Block keys = blocks[other];
      score(own, keys, head / group, queries, scores);
      multiply<PAIRS>(words_of(keys_of(value, keys, head / group)), grads, BLOCK, size_words,
                      matrix_of(slopes, keys.length, own.length, BLOCK), false);
      for (Index k = 0; k < keys.length; k += 2) {
        ahead.fetch(6);
        for (Index q = 0; q < own.length; q += LANES) {
          Vector slope[2];
          UNROLL for (int i = 0; i < 2; i++) {
            const Index row = (k + i) * BLOCK;
            Vector weight = power_of_two((at(scores + row + q) - at(log_sum + q)) * factor, PAIRS);
            slope[i] = weight * (at(slopes + row + q) * slope_factor - at(mean_slope + q));
            if (k + i == keys.length) slope[i] = Vector{};
            // In place, as the left operands of the keys' and the values' products.
            write((char*)(scores + row) + q * (4 >> PAIRS), PAIRS, weight);
            write((char*)(slopes + row) + q * (4 >> PAIRS), PAIRS, slope[i]);
          }
          if (PAIRS) put_two_keys(packed_slopes, k, q, slope[0], slope[1]);
        }
      }
      weigh(packed_keys + (head / group * count + other) * slab, packed_slopes, keys, own, sums,
            other != index);
      // sums[keys, size] += weights[keys, queries] packed_block
      auto add_to_keys = [&](float* weights, const float* packed_block, float* all_sums) {
        multiply<PAIRS>({weights, BLOCK, 1}, packed_block, padded, words_in(own.length, PAIRS),
                        matrix_of(all_sums + keys.start * padded, keys.length, size, padded), true);
      };
      add_to_keys(slopes, query_rows, key_sums), add_to_keys(scores, grad_rows, value_sums);
    }
    write_transposed(sums, BLOCK, queries_of(grad_query, own, head), queries);
  }

  // What the task of this block and head will read and write, if there is such a task.
  Prefetcher rows_of(Index index, Index head, std::initializer_list<Matrix> matrices) const {
    Prefetcher ahead;
    if (index < count && head < heads && blocks[index].start >= past)
      for (const Matrix& m : matrices) ahead.add(queries_of(m, blocks[index], head));
    return ahead;
  }
};

template <bool PAIRS>
static void attend(const Attention<PAIRS>& job, int threads) {
  const Index count = job.count, own_size = 2 * job.slab + SQUARE;
  Buffer values, scratch;
  values.reserve(job.key_heads * count * job.slab), scratch.reserve(threads * own_size);
#pragma omp parallel num_threads(threads)
  {
    job.pack_blocks(job.value, values.data);
#pragma omp for schedule(dynamic) nowait
    for (Index task = 0; task < job.heads * count; task++)
      if (job.blocks[task % count].start >= job.past)
        job.forward(task % count, task / count, values.data,
                    scratch.data + omp_get_thread_num() * own_size,
                    job.rows_of((task + 1) % count, (task + 1) / count, {job.query, job.output}));
  }
}

// `grads` are those of the output, the queries, the keys and the values.
template <bool PAIRS>
static void attend_backward(const Attention<PAIRS>& job, const Matrix* grads, int threads) {
  const Index count = job.count, size = job.size;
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
        if (job.blocks[i / job.group].start >= job.past)
          job.backward(i / job.group, task / parts * job.group + i % job.group, grads[0], grads[1],
                       keys.data, own, own + sums_size,
                       scratch.data + omp_get_thread_num() * own_size,
                       job.rows_of((i + parts) / job.group,
                                   task / parts * job.group + (i + parts) % job.group,
                                   {job.query, grads[0], job.output, grads[1]}));
    }
#pragma omp for nowait
    for (Index row = 0; row < job.key.rows; row++)
      for (Index head = 0; head < job.key_heads; head++)
        for (Index kind = 0; kind < 2; kind++) {
          const Matrix target = grads[2 + kind].part(row, 1, head * size, size);
          const float* first = sums.data + (head * parts * 2 + kind) * sums_size + row * job.padded;
          for (Index j = 0; j < size; j += LANES) {
            Vector sum = {};
            for (Index part = 0; part < parts; part++) sum += at(first + part * 2 * sums_size + j);
            store(target, 0, j, sum);
          }
        }
  }
}

// The matrices are those of `Attention`, in its order. `scale` must be positive.
extern "C" int attention(const Matrix* m, int threads, const Block* blocks, Index count, Index size,
                         Index window, float scale) try {
  with_pairs(m[0].is_bf16, [&](auto pairs) {
    attend<pairs>({m[0], m[1], m[2], m[3], m[4], blocks, count, size, window, scale}, threads);
  });
  return DONE;
} catch (const std::bad_alloc&) {
  return OUT_OF_MEMORY;
}

// After those come the four gradients.
extern "C" int attention_backward(const Matrix* m, int threads, const Block* blocks, Index count,
                                  Index size, Index window, float scale) try {
  with_pairs(m[0].is_bf16, [&](auto pairs) {
    const Attention<pairs> job{m[0], m[1], m[2], m[3], m[4], blocks, count, size, window, scale};
    attend_backward(job, m + 5, threads);
  });
  return DONE;
} catch (const std::bad_alloc&) {
  return OUT_OF_MEMORY;
}
