"""The rules of the source tree that import-linter cannot state."""

import ast
from collections import Counter, defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import dibs

SOURCE = Path(dibs.__file__).parent
TESTS = Path(__file__).parent
MODULES = [path for path in SOURCE.rglob("*.py") if not path.name.startswith("__")]
# These test the product as a whole, or support the other tests.
WHOLE_PRODUCT = {"faults", "gpu", "releases", "simulation", "support", "vm", "docs"}


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("dibs", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(TopologicalSorter(imports).static_order()) == graph.modules


def test_no_folder_has_over_15_modules():
    sizes = Counter(path.parent for path in MODULES)
    assert {folder: size for folder, size in sizes.items() if size > 15} == {}


def test_a_class_name_means_one_thing():
    places = defaultdict(list)
    for path in MODULES:
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(str(path.relative_to(SOURCE)))
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_the_tests_mirror_the_source():
    folders = {path.parent.relative_to(TESTS) for path in TESTS.glob("*/**/test_*.py")}
    assert [one for one in folders if one.parts[0] not in WHOLE_PRODUCT and not (SOURCE / one).is_dir()] == []
