"""GEMM over packed weights, with the bias, activation, gate and residual fused into its epilogue.

`panels` is [N / PANEL_WIDTH, K, PANEL_WIDTH], so each thread reads one contiguous range of it.
`scale_bias` is [N / PANEL_WIDTH, 2, PANEL_WIDTH]: the scale and the bias of each output feature.
"""

from numba import prange

from counterpoint.backends.cpu.activations import IDENTITY, apply_activation
from counterpoint.backends.cpu.simd import (
    SCRATCH_SIZE,
    Address,
    Array,
    Vector,
    add_offset,
    allocate_scratch,
    fma,
    get_address,
    load,
    store,
)
from counterpoint.backends.cpu.target import (
    IS_EARLIER_ZEN,
    IS_ZEN_5,
    LANES,
    PANEL_WIDTH,
    TILE_ROWS,
    kernel,
    parallel_kernel,
)
from counterpoint.backends.cpu.tile import (
    CACHE_LINE_BYTES,
    get_k_per_group,
    get_max_tile_rows,
    multiply_weight_tile,
)

BLOCK_M = 96  # input rows per pass over the weights; they stay in the L2 cache
BLOCK_K_BYTES = 16384  # weight bytes per K block; they stay in L1 for all BLOCK_M rows
# How many bytes ahead the weights are prefetched. `_multiply_panel` adds up to one K block to this
# if the rows span several tiles.
PREFETCH_DISTANCE = 4096 if IS_ZEN_5 else 8192

assert BLOCK_M * PANEL_WIDTH <= SCRATCH_SIZE


@parallel_kernel
def gemm(
    x: Array,
    panels: Array,
    scale_bias: Array,
    out: Array,
    activation: int,
    is_gated: bool,
    accumulate: bool,
) -> None:
    """Write `activation(x @ weights + bias)` to `out`, or add it to `out` if `accumulate`.

    If `is_gated`, a panel's columns alternate between LANES gate features and LANES up-projection
    features, and the result is `activation(gate) * up`.
    """
    num_row_blocks = -(-len(x) // BLOCK_M)
    for row_block in range(num_row_blocks):
        row_start = row_block * len(x) // num_row_blocks
        row_end = (row_block + 1) * len(x) // num_row_blocks
        for panel in prange(len(panels)):
            _compute_panel(
                x, row_start, row_end, panels, scale_bias, panel, out, activation, is_gated,
                accumulate,
            )  # fmt: skip


@parallel_kernel
def gather_gemm(
    x: Array, panels: Array, scale_bias: Array, rows: Array, columns: Array, out: Array
) -> None:
    """Write element `[rows[i], columns[i]]` of `gemm`'s result to `out[i]`."""
    for i in prange(len(out)):
        out[i] = _compute_element(x, rows[i], panels, scale_bias, columns[i])


@kernel
def _compute_element(x: Array, row: int, panels: Array, scale_bias: Array, column: int) -> float:
    sums = allocate_scratch()
    panel, offset = divmod(column, PANEL_WIDTH)
    _multiply_panel(x, row, 1, panels, panel, sums)
    store(sums, 0, _apply_scale_bias(sums, get_address(scale_bias, panel), offset // LANES * LANES))
    value: float = sums[offset % LANES]
    return value


@kernel
def _compute_panel(
    x: Array,
    row_start: int,
    row_end: int,
    panels: Array,
    scale_bias: Array,
    panel: int,
    out: Array,
    activation: int,
    is_gated: bool,
    accumulate: bool,
) -> None:
    """Multiply `x[row_start:row_end]` by one panel, and apply the epilogue."""
    sums = allocate_scratch()
    panel_scale_bias = get_address(scale_bias, panel)
    _multiply_panel(x, row_start, row_end - row_start, panels, panel, sums)
    vectors_per_output = 2 if is_gated else 1
    for row in range(row_start, row_end):
        row_sums = add_offset(sums, (row - row_start) * PANEL_WIDTH)
        out_row = get_address(out, row)
        for offset in range(0, PANEL_WIDTH, vectors_per_output * LANES):
            value = _apply_scale_bias(row_sums, panel_scale_bias, offset)
            if activation != IDENTITY:
                value = apply_activation(value, activation)
            if is_gated:
                value = value * _apply_scale_bias(row_sums, panel_scale_bias, offset + LANES)
            column = (panel * PANEL_WIDTH + offset) >> is_gated
            if accumulate:
                value = value + load(out_row, column, out.shape[1] - column)
            store(out_row, column, value, out.shape[1] - column)


@kernel
def _apply_scale_bias(sums: Address, scale_bias: Address, offset: int) -> Vector:
    return fma(load(sums, offset), load(scale_bias, offset), load(scale_bias, PANEL_WIDTH + offset))


@kernel
def _multiply_panel(
    x: Array, row_start: int, num_rows: int, panels: Array, panel: int, sums: Address
) -> None:
    """Write `x[row_start:][:num_rows] @ panels[panel]` to `sums`.

    Each tile prefetches an equal part of the next K block, so memory reads overlap with all tiles.
    """
    k, x_stride = panels.shape[1], x.shape[1]
    row_bytes = PANEL_WIDTH * panels.itemsize
    block_k = BLOCK_K_BYTES // row_bytes
    num_tiles = -(-num_rows // get_max_tile_rows(get_address(panels)))
    prefetch_stride = -(-min(CACHE_LINE_BYTES, row_bytes) // num_tiles)
    prefetch_offset = PREFETCH_DISTANCE // row_bytes + block_k - block_k // num_tiles
    # With few rows, the weights are read at an almost constant rate. Zen 4 is then faster with
    # only its hardware prefetcher, but Zen 5 is not.
    use_hardware_prefetch = IS_EARLIER_ZEN and num_rows <= TILE_ROWS
    if use_hardware_prefetch:
        block_k, prefetch_stride = get_k_per_group(get_address(panels)), 0
    for k_start in range(0, k, block_k):
        k_size = min(block_k, k - k_start)
        # `x_stride` exceeds `k` if `x` is quantized, because its rows also hold per-group scales.
        x_column = k_start * x_stride // k
        for tile in range(num_tiles):
            tile_start = tile * num_rows // num_tiles
            tile_end = (tile + 1) * num_rows // num_tiles
            inputs = get_address(x, row_start + tile_start, x_column)
            weights = get_address(panels, panel, k_start)
            if use_hardware_prefetch:
                prefetch_ptr = weights
            else:
                prefetch_k = k_start + prefetch_offset + tile * k_size // num_tiles
                prefetch_ptr = get_address(panels, panel, prefetch_k)
            outputs = add_offset(sums, tile_start * PANEL_WIDTH)
            multiply_weight_tile(
                tile_end - tile_start, k_size, inputs, x_stride, weights, PANEL_WIDTH, outputs,
                PANEL_WIDTH, k_start == 0, prefetch_ptr, prefetch_stride,
            )  # fmt: skip
