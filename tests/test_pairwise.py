"""The default suite leaves cases of a matrix out, but never a pair of options."""

import itertools

import pytest

from tests.support.pairwise import covering_indices, pairwise

CONFTEST = """
import pytest
from tests.conftest import pytest_addoption, pytest_collection_modifyitems
"""
TESTS = """
import pytest

@pytest.mark.parametrize("family", ["llama", "qwen", "gpt"])
@pytest.mark.parametrize("keys", [{}, {"lora": True}, {"dora": True}], ids=["full", "lora", "dora"])
@pytest.mark.parametrize("count", [5, 40])
@pytest.mark.pairwise
def test_matrix(family, keys, count): ...

@pytest.mark.parametrize("count", [5, 40])
def test_plain(count): ...

@pytest.mark.thorough
def test_slow(): ...
"""


def assert_has_every_pair(cases, axes):
    for first, second in itertools.combinations(range(len(axes)), 2):
        found = {(case[first], case[second]) for case in cases}
        assert found == set(itertools.product(axes[first], axes[second]))


@pytest.mark.parametrize(
    ("sizes", "most"),
    [((4,), 4), ((4, 3), 12), ((2, 2, 2), 4), ((7, 2, 2), 14), ((20, 2, 6), 120), ((3,) * 5, 17)],
)
def test_every_pair_is_covered_by_few_cases(sizes, most):
    axes = [range(size) for size in sizes]
    cases = pairwise(*axes)
    assert_has_every_pair(cases, axes)
    assert max(sizes) <= len(cases) <= most


def test_only_the_given_cases_are_chosen_from():
    assert covering_indices([("a", 1), ("a", 1), ("b", 2)]) == [0, 2]


def test_the_markers_choose_what_pytest_runs(pytester):
    pytester.makeconftest(CONFTEST)
    pytester.makeini("[pytest]\nmarkers =\n  pairwise\n  thorough")
    pytester.makepyfile(test_cases=TESTS)

    def collected(*options):
        run = pytester.inline_run("--collect-only", *options)
        return [item.name for item in run.getcall("pytest_collection_finish").session.items]

    names = collected()
    cases = [name.split("[")[1][:-1].split("-") for name in names if "matrix" in name]
    assert_has_every_pair(cases, [("5", "40"), ("full", "lora", "dora"), ("llama", "qwen", "gpt")])
    assert len(cases) < 12 and names[len(cases) :] == ["test_plain[5]", "test_plain[40]"]
    assert len(collected("--thorough")) == 18 + 2 + 1
    assert len(collected("test_cases.py::test_matrix")) == 18
