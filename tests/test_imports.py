import graphlib

import grimp


def test_no_module_imports_itself_through_others():
    """Imports inside functions, and those for types alone, count too."""
    graph = grimp.build_graph("trainloop", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 200
