"""Ops that read or change more than their schemas say, so that no graph can hold them."""

from firstlight.ops.table import define

# These depend on the storage behind a tensor, or on something outside the program's tensors.
define(
    "set_ is_set_to as_strided_copy as_strided_scatter _resize_output_ _lazy_clone is_pinned "
    "_pin_memory record_stream from_file _print",
    is_recordable=False,
)
# These change running statistics, or the state of cuDNN's dropout.
define(
    "batch_norm_update_stats batch_norm_gather_stats batch_norm_gather_stats_with_counts "
    "miopen_batch_norm _cudnn_rnn miopen_rnn",
    is_recordable=False,
)
