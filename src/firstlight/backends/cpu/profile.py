# TEMPORARY
from typing import Any


def kernel_names(program: Any) -> dict[int, str]:
    return {kernel.key: kernel.name for kernel in program.list_kernels()}
