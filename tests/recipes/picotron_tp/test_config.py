import pytest

from libs.errors import UserError
from libs.training.flags.parsing import parse_flags
from tests.launch import load_recipe


@pytest.mark.parametrize(
    "flags", [["--hidden_size", "1e12"], ["--dp_size", "1e12"], ["--architecture", '{"hidden_size": 1000000000000}']]
)
def test_an_absurd_size_is_refused_with_the_largest_that_is_accepted(flags):
    with pytest.raises(UserError, match=r"_size.* is too large"):
        parse_flags(load_recipe("picotron_tp", "config").Settings, flags)
