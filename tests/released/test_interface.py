"""Every name, argument, flag and chapter parameter of release 21f9ab9 still works.

interface.json was written by that release, and is never edited. It holds the names in `labkit`
and `labkit.errors`, the deeper ones that its manual and notebooks use, and the classes that
those return.
"""

import importlib
import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest
from interface import breaks, describe, flags

import labkit
from labkit.aliases import ALIASES
from labkit.batch.catalogue import select_chapters
from labkit.cli import cli
from labkit.files import ROOT
from labkit.isolate import child_environment

RELEASED = json.loads(Path(__file__).with_name("interface.json").read_text())


@pytest.mark.parametrize("path", RELEASED["names"])
def test_a_released_name_takes_what_it_took(path):
    module, name = path.split(":")
    old, new = RELEASED["names"][path], describe(getattr(importlib.import_module(module), name))
    assert old.get("is") == new.get("is")
    assert breaks(old.get("takes"), new.get("takes")) == []
    assert set(old.get("bases", ())) <= set(new.get("bases", ()))
    for member, takes in old.get("members", {}).items():
        assert breaks(takes, new["members"][member]) == [], member


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_released_command_has_its_flags(name):
    now = flags(cli.get_command(None, name))
    for flag, old in RELEASED["commands"][name].items():
        assert (now[flag]["count"], now[flag]["default"]) == (old["count"], old["default"])
        assert set(old["choices"]) <= set(now[flag]["choices"])


def test_the_released_chapters_have_their_parameters():
    for chapter in select_chapters(ROOT / "notebooks", list(RELEASED["chapters"])):
        assert set(RELEASED["chapters"][chapter.name]) <= chapter.defaults.keys()


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (["a", "b=1", "*c=2", "*d=3"], False),
        (["a", "b=1", "d=3", "*c=2"], False),
        (["a", "d=3", "b=1", "*c=2"], True),
        (["a", "b=0", "*c=2"], True),
        (["a", "b=1", "*c=2", "*d"], True),
        (["a", "b=1"], True),
    ],
)
def test_only_a_new_optional_parameter_is_no_break(new, broken):
    assert bool(breaks(["a", "b=1", "*c=2"], new)) == broken


def test_every_path_can_be_reached_from_a_bare_import():
    paths = [path.replace(":", ".") for path in RELEASED["names"]]
    script = f"import labkit\n{', '.join(paths)}\nfrom labkit.models import *\nTinyBlock"
    subprocess.run([sys.executable, "-c", script], env=child_environment(), check=True)


@pytest.mark.parametrize("path", ALIASES)
def test_an_alias_gives_the_very_objects_of_its_home(path):
    alias, home = (importlib.import_module(f"labkit.{p}") for p in (path, ALIASES[path].split()[0]))
    names = [name for name in vars(home) if not name.startswith("_")]
    assert all(getattr(alias, name) is getattr(home, name) for name in names)
    assert set(names) <= set(dir(alias)) and not hasattr(alias, "no_such_name")


def test_every_public_name_loads():
    for name in dir(labkit):
        assert callable(found := getattr(labkit, name)) and not inspect.ismodule(found)
