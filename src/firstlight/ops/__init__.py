"""What the compiler knows about each op. Importing a family's file enters its ops in the table."""

from firstlight.ops import (  # noqa: F401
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
    scatters,
    unrecordable,
    view_ops,
)
