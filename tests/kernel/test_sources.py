import pytest

from labkit import plugin_source
from labkit.errors import UsageError


def test_a_definition_comes_whole_with_its_comment_and_template_line():
    kernel = plugin_source("plain.cuh", "plain").splitlines()
    assert kernel[0] == "template <class T>" and "void plain(" in kernel[1] and kernel[-1] == "}"
    method, short = plugin_source("plugin.cpp", "supportsFormatCombination", "clone").split("\n\n")
    assert method.startswith("// The grid is always fp32") and method.endswith("\n}")
    assert method.count("{") == method.count("}") and "\n" not in short


def test_a_struct_comes_whole():
    lines = plugin_source("coordinates.h", "Neighbours").splitlines()
    assert lines[1:3] == ["template <class Index>", "struct Neighbours {"] and lines[-1] == "};"


@pytest.mark.parametrize("names", [("plain.cuh", "locate"), ("absent.cuh",)])
def test_a_function_that_is_only_called_and_a_missing_file_are_refused(names):
    with pytest.raises(UsageError, match=names[-1]):
        plugin_source(*names)


def test_the_listings_that_copies_of_chapter_05_ask_for_exist():
    listings = {
        "plain.cuh": "plain sample_point",
        "coordinates.h": "locate neighbours sample window",
        "direct.cuh": "blend",
        "gather_records.cuh": "sample_round",
        "choose.cuh": "rows_stepped takes_packed_route",
    }
    for file, names in listings.items():
        assert all(f" {name}(" in plugin_source(file, name) for name in names.split())
