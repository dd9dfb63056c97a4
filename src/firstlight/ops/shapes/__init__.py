"""Shape rules: the symbolic sizes of an op's results, and what it needs of its operands' sizes."""

from firstlight.ops.shapes import networks, tensors, views  # noqa: F401  (they fill the table)
from firstlight.ops.shapes.table import NoRuleError, results_of

__all__ = ["NoRuleError", "results_of"]
