"""The shape of the source tree. Its layers are checked by the contracts in pyproject.toml."""

import graphlib
from collections import Counter

import grimp
from public import ROOT


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("firstlight", cache_dir=None)  # with imports under TYPE_CHECKING
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # a circle raises
    assert order.index("firstlight.ir.graph") < order.index("firstlight.api")


def test_no_folder_has_more_than_24_files():
    counts = Counter(path.parent for path in (ROOT / "src").rglob("*.py"))
    assert max(counts.values()) <= 24, counts.most_common(1)
