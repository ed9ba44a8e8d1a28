import pytest

from libs.errors import UserError
from libs.training import TrainSettings
from libs.training.flags.parsing import parse_flags
from libs.training.planning.machines import GPUS, find_gpu


@pytest.mark.parametrize(
    ("typed", "card"),
    [
        *((gpu.name.lower(), gpu.name) for gpu in GPUS),
        ("4090", "RTX4090"),
        ("NVIDIA GeForce RTX 4090", "RTX4090"),
        ("A100", "A100-80GB"),
        ("a100_40gb", "A100-40GB"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("NVIDIA A100 80GB PCIe", "A100-80GB"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100-PCIe"),
        ("Tesla T4", "T4"),
        ("NVIDIA RTX A6000", "A6000"),
    ],
)
def test_a_card_is_found_by_its_usual_names(typed, card):
    assert find_gpu(typed).name == card


def test_a_size_alone_has_a_little_less_memory_than_it_says_and_no_speed():
    assert 23 < find_gpu("24GB").memory_gib < 24 and find_gpu("24 GiB").tflops is None


@pytest.mark.parametrize("name", ["H1000", "0GB", "GB", "NVIDIA", "24", "-3"])
def test_an_unknown_card_gets_the_list(name):
    with pytest.raises(UserError, match=r"such as 24GB, or one of T4, .*H200"):
        parse_flags(TrainSettings, ["--dry_run", f"--plan_gpu={name}"])


@pytest.mark.parametrize("flags", [["--plan_gpu", "H100"], ["--plan_ranks", "8"]])
def test_a_planning_flag_never_starts_a_real_run(flags):
    with pytest.raises(UserError, match="it is for --dry_run"):
        parse_flags(TrainSettings, flags)
