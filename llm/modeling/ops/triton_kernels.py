"""Triton kernels for RoPE, the MLP's gate and the loss. Each computes in fp32, in one launch.

The number of tokens is never specialized on, so a new batch length compiles nothing.
"""

# Triton reads annotations as types of its own, so only its constants have any.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def _rotate_tile(
    source, output, cos, sin, tile, tokens, token_stride, head_stride,
    SIGN: tl.constexpr, HEADS: tl.constexpr, HALF: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    # A row is one head of one token.
    rows = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    token, head = rows // HEADS, rows % HEADS
    inside = (token < tokens) & (columns < HALF)
    angles = token * (2 * HALF) + columns
    cosine = tl.load(cos + angles, inside).to(tl.float32)
    sine = tl.load(sin + angles, inside).to(tl.float32) * SIGN
    source += token * token_stride + head * head_stride + columns
    first = tl.load(source, inside).to(tl.float32)
    second = tl.load(source + HALF, inside).to(tl.float32)
    output += rows * (2 * HALF) + columns
    tl.store(output, first * cosine - second * sine, inside)
    tl.store(output + HALF, second * cosine + first * sine, inside)


@triton.jit(do_not_specialize=["tokens"])
def rotate(
    query, key, new_query, new_key, cos, sin, tokens,
    query_token_stride, query_head_stride, key_token_stride, key_head_stride,
    SIGN: tl.constexpr, QUERY_HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, HALF: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The first programs turn the queries, and the rest the keys."""
    tile, query_tiles = tl.program_id(0), tl.cdiv(tokens * QUERY_HEADS, ROWS)
    if tile < query_tiles:
        _rotate_tile(
            query, new_query, cos, sin, tile, tokens, query_token_stride, query_head_stride,
            SIGN, QUERY_HEADS, HALF, ROWS, COLUMNS,
        )  # fmt: skip
    else:
        _rotate_tile(
            key, new_key, cos, sin, tile - query_tiles, tokens, key_token_stride, key_head_stride,
            SIGN, KEY_HEADS, HALF, ROWS, COLUMNS,
        )  # fmt: skip


@triton.jit
def _activation(x, IS_SILU: tl.constexpr):
    """Its value and its slope. SiLU and GELU's tanh form are both `x * sigmoid(inner(x))`."""
    if IS_SILU:
        inner, inner_slope = x, 1.0
    else:
        factor = 1.5957691216057308  # 2 * sqrt(2 / pi)
        inner = factor * x * (1 + 0.044715 * x * x)
        inner_slope = factor * (1 + 3 * 0.044715 * x * x)
    share = tl.sigmoid(inner)
    return x * share, share + x * share * (1 - share) * inner_slope


@triton.jit
def _gate_tile(tokens, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    across = tl.cdiv(WIDTH, COLUMNS)
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return rows, columns, (rows < tokens) & (columns < WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def gate_forward(
    gate, up, output, tokens, gate_stride, up_stride,
    IS_SILU: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, inside = _gate_tile(tokens, WIDTH, ROWS, COLUMNS)
    gates = tl.load(gate + rows * gate_stride + columns, inside).to(tl.float32)
    ups = tl.load(up + rows * up_stride + columns, inside).to(tl.float32)
    opened, _ = _activation(gates, IS_SILU)
    tl.store(output + rows * WIDTH + columns, opened * ups, inside)


@triton.jit(do_not_specialize=["tokens"])
def gate_backward(
    gate, up, grad, output, grad_gate, tokens, gate_stride, up_stride,
    IS_SILU: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`grad` becomes the gradient of `up`."""
    rows, columns, inside = _gate_tile(tokens, WIDTH, ROWS, COLUMNS)
    places = rows * WIDTH + columns
    gates = tl.load(gate + rows * gate_stride + columns, inside).to(tl.float32)
    ups = tl.load(up + rows * up_stride + columns, inside).to(tl.float32)
    grads = tl.load(grad + places, inside).to(tl.float32)
    opened, slope = _activation(gates, IS_SILU)
    tl.store(output + places, opened * ups, inside)
    tl.store(grad_gate + places, grads * ups * slope, inside)
    tl.store(grad + places, grads * opened, inside)


@triton.jit(do_not_specialize=["count"])
def cross_entropy(
    logits, targets, losses, count, scale,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One pass finds each row's log-sum-exp, and a second writes its gradient over the logits."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    is_row = rows < count
    target = tl.load(targets + rows, is_row, 0)
    starts = logits + rows[:, None] * WIDTH
    # Finite, since a masked column's -inf minus this must not be NaN.
    highest = tl.full([ROWS], -1e38, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    picked = tl.zeros([ROWS], tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        inside = is_row[:, None] & (columns < WIDTH)
        values = tl.load(starts + columns, inside).to(tl.float32)
        values = tl.where(inside, values, float("-inf"))
        higher = tl.maximum(highest, tl.max(values, 1))
        total = total * tl.exp(highest - higher) + tl.sum(tl.exp(values - higher[:, None]), 1)
        picked += tl.sum(tl.where(columns == target[:, None], values, 0.0), 1)
        highest = higher
    log_sum = highest + tl.log(tl.where(is_row, total, 1.0))
    tl.store(losses + rows, log_sum - picked, is_row)
    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        inside = is_row[:, None] & (columns < WIDTH)
        values = tl.load(starts + columns, inside).to(tl.float32)
        chances = tl.exp(tl.where(inside, values - log_sum[:, None], 0.0))
        grad = tl.where(columns == target[:, None], chances - 1, chances)
        tl.store(starts + columns, grad * scale, inside)
