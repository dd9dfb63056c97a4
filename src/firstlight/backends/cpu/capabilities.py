"""The abilities and tuning of the CPU's kernels. Importing this does not load LLVM."""

import torch

from firstlight.ir.capabilities import Capabilities

CAPABILITIES = Capabilities(
    device=torch.device("cpu"),
    dtypes=frozenset({
        torch.float16, torch.bfloat16, torch.float32, torch.float64,
        torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64,
    }),
    alignment_bytes=64,
    max_attention_scores=1 << 22,  # with more, ATen's blocked kernel moves less memory
    max_pooling_taps=25,
    max_upsampling_factor=4,
    max_convolution_taps=128,
    max_transposed_stride=4,
    min_group_filters=3,
    max_im2col_offset=1 << 29,  # the packing kernels compute byte offsets in 32 bits
    max_im2col_size=1 << 25,
    max_depthwise_taps=49,
    small_image=400,
    max_row_surplus=1.2,
    im2col_chunk=1 << 20,
    max_im2col_chunks=32,
    library_call_cost=80_000_000,
    library_weight_cost=288,
    im2row_packing_cost=32,
    im2row_store_cost=192,
    few_results=8,
    long_reduction=1 << 16,
    reduction_parts=32,
    long_row=256,
    large_matrix=1 << 19,
    band_rows=16,
    band_pixels=128,
    small_sum=256,
    max_kernel_values=4096,
    max_kernel_stores=256,
    max_kernel_reductions=6,
    cheap_cost=3,
    few_iterations=1024,
    row_epilogue=12,
    large_value=1 << 14,
    max_delay=8,
    max_fusion_distance=200,
    min_rerolled_chains=4,
    max_chain_readers=12,
    min_early_write_bytes=1 << 14,
    fused_byte_cost=1 / 16,
    reduced_byte_cost=1 / 4,
    multiply_cost=1 / 64,
    min_copy_cost=1 << 14,
)  # fmt: skip
