"""Today's code still accepts every call, flag and preset of each release. COMMIT.json lists what one released."""

import json
from pathlib import Path

import pytest

from tests.launch import ROOT, Job
from tests.released.interface import breaks, describe

RELEASES = sorted(Path(__file__).parent.glob("*.json"))


@pytest.fixture(scope="module")
def today():
    return Job(lambda: describe(ROOT), 1).returned()[0]  # In another process, because it imports every recipe.


@pytest.mark.parametrize("release", RELEASES, ids=lambda file: file.stem)
def test_every_released_name_signature_flag_and_preset_still_works(release, today):
    found = breaks(json.loads(release.read_text("utf-8")), today)
    assert not found, "\n".join(found)


def call(parameters):
    return {"f": {"parameters": parameters.split()}}


@pytest.mark.parametrize(
    ("released", "changed", "fault"),
    [
        (call("a b=1"), {}, "is gone"),
        (call("a b=1"), {"f": {}}, "is not callable"),
        (call("a b=1"), call("a c=2 b=1"), "by position"),
        (call("a b=1"), call("a * b=1"), "by position"),
        (call("a b=1"), call("a b=2"), "the default of b"),
        (call("a b=1"), call("a b"), "the default of b"),
        (call("a * b=1"), call("a * c=1"), "no longer takes b"),
        (call("a"), call("a * b"), "now needs b"),
        (call("a *rest"), call("a b=1 *rest"), "by position"),
        (call("a **options"), call("a"), "no longer takes **kwargs"),
        ({"T": {"tuple": ["a"]}}, {"T": {"tuple": ["a", "b"]}}, "its tuple"),
        ({"E": {"bases": ["ValueError"]}}, {"E": {"bases": []}}, "is no longer a ValueError"),
        ({"C": {"abstract": []}}, {"C": {"abstract": ["run"]}}, "must now define run"),
        ({"s --x": {"default": "1"}}, {"s --x": {"required": True}}, "its default"),
        ({"s --x": {"accepts": ["'a'", "'b'"]}}, {"s --x": {"accepts": ["'a'"]}}, "no longer accepts 'b'"),
        ({"s": {}}, {"s": {}, "s --x": {"required": True}}, "is new and required"),
    ],
)
def test_a_change_that_would_break_a_user_is_found(released, changed, fault):
    assert fault in " ".join(breaks(released, changed))


def test_new_names_and_new_optional_arguments_break_nobody():
    released = call("a b * c=1") | {"s --x": {"required": True}}
    new_script = {"t": {}, "t --y": {"required": True}}
    assert not breaks(released, call("a b=0 d=2 c=1 * e=3") | {"s --x": {"default": "None"}} | new_script)
