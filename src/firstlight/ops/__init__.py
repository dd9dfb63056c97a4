"""The op table: what each ATen op computes, said in lazy values. One file holds one family."""

from firstlight.ops import (  # noqa: F401  (importing a family enters it in the table)
    activations,
    arithmetic,
    attention,
    convolutions,
    factories,
    indexing,
    layout,
    losses,
    matmul,
    norms,
    pooling,
    reductions,
)
from firstlight.ops.table import (
    IfFinite,
    fits_kernels,
    has_lowering,
    is_fusible,
    is_heavy,
    lower_op,
    result_types,
    room_of,
)

__all__ = [
    "IfFinite",
    "fits_kernels",
    "has_lowering",
    "is_fusible",
    "is_heavy",
    "lower_op",
    "result_types",
    "room_of",
]
