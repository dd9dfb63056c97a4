"""What a backend's kernels can do, and the tuning that suits its hardware."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from firstlight.ir.types import TensorType


class Capabilities(NamedTuple):
    """A backend passes this to the lowerings, the scheduler and the partitioner.

    Sizes count elements, unless the name says bytes.
    """

    device: torch.device
    dtypes: frozenset[torch.dtype]
    alignment_bytes: int  # of each temporary buffer

    # An op that passes one of these limits is left to ATen. A tap is one element of a window.
    max_attention_scores: int
    max_pooling_taps: int
    max_upsampling_factor: int
    max_convolution_taps: int
    max_transposed_stride: int  # the product of a transposed convolution's strides
    min_group_filters: int  # with fewer, im2col costs more than the GEMM that reads it
    max_im2col_offset: int  # the size of a tensor that im2col can address
    max_im2col_size: int  # the size of an im2col matrix that is stored whole

    # How convolutions are lowered.
    max_depthwise_taps: int  # up to this, a depthwise convolution is a fused loop
    small_image: int  # the images of a batch share one GEMM if each result is smaller
    max_row_surplus: float  # by what factor rows may be lengthened to make them contiguous
    im2col_chunk: int  # a weight's gradient stores this much im2col at a time...
    max_im2col_chunks: int  # ...unless that would take more chunks than this

    # Whether im2row beats the library's convolution. The unit is our loss on one multiply-add.
    library_call_cost: int
    library_weight_cost: int  # of reordering one weight
    im2row_packing_cost: int  # of each element of the im2row matrix
    im2row_store_cost: int  # of each result

    # When a reduction is split in two stages, so that threads can share the first.
    few_results: int  # it is split if it has fewer results than this...
    long_reduction: int  # ...and this many terms in each
    reduction_parts: int  # into this many parts
    long_row: int  # a symbolic number of rows of this length gives one part a row
    large_matrix: int  # it is also split if it runs down the columns of a matrix this large...
    band_rows: int  # ...into bands of this many rows
    band_pixels: int  # a channels-last group norm sums bands of at least this many pixels
    small_sum: int  # a float32 sum of this many terms costs no more in float64

    # Fusion.
    max_kernel_values: int
    max_kernel_stores: int
    max_kernel_reductions: int  # each may compute the values before it again
    cheap_cost: int  # a value that costs no more is computed again for each reader
    few_iterations: int  # up to this, repeated work costs less than another kernel
    row_epilogue: int  # how many ops after a reduction still count as part of it
    large_value: int  # a value this large keeps its operands alive...
    max_delay: int  # ...for at most this many more steps, in order to fuse
    max_fusion_distance: int  # in nodes: a block may end between a value and a reader further off
    min_rerolled_chains: int  # how many equal elementwise chains are worth one template
    max_chain_readers: int  # a value with more readers is shared, and belongs to no chain
    min_early_write_bytes: int  # a smaller input is copied sooner than journaled

    # The cost of computing a value again in the backward, where saving one byte costs 1.
    fused_byte_cost: float  # for each byte that a fused op gives
    reduced_byte_cost: float  # for each byte that an op reads in a pass of its own
    multiply_cost: float  # for each multiplication of a matmul
    min_copy_cost: int  # of saving a copy of an input, however small

    def supports(self, type: Any) -> bool:
        """Whether this is a tensor type with a dtype and device that kernels handle."""
        is_tensor = isinstance(type, TensorType)
        return is_tensor and type.dtype in self.dtypes and type.device == self.device

    def can_access(self, type: Any) -> bool:
        """Whether kernels can read and write a value of this type. No loop may be empty."""
        return self.supports(type) and type.numel != 0
