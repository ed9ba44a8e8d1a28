import pytest

from tests.scale.recording import Call
from tests.scale.replay import MismatchError, replay

ALL = (0, 1, 2)
SUM, GATHER = Call("all_reduce", ALL, 8, group="a"), Call("all_gather", ALL, 8, group="b")


def ring(rank, together):
    send = Call("send", ALL, 8, group="a", peer=(rank + 1) % 3, batch=0)
    return [send, send._replace(kind="recv", peer=(rank - 1) % 3, batch=int(not together))]


def test_calls_that_match_get_through_even_if_a_rank_was_not_recorded():
    replay({rank: [SUM, *ring(rank, together=True), GATHER] for rank in ALL})
    replay({rank: [SUM, *ring(rank, together=True), GATHER] for rank in (0, 1)})


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ([GATHER, SUM], "would hang"),
        ([SUM], "would hang"),
        ([SUM, GATHER, GATHER], "would hang"),
        ([SUM._replace(bytes=4), GATHER], "meets"),
        ([SUM._replace(detail="float16"), GATHER], "meets"),
        ([SUM._replace(kind="broadcast"), GATHER], "meets"),
    ],
)
def test_another_order_count_size_type_or_operation_is_caught(second, message):
    with pytest.raises(MismatchError, match=message):
        replay({0: [SUM, GATHER], 1: second})


def test_a_ring_in_which_every_rank_sends_before_it_receives_is_caught():
    with pytest.raises(MismatchError, match="rank 2 waits in send of 8 bytes"):
        replay({rank: ring(rank, together=False) for rank in ALL})


def test_a_receive_of_another_size_is_caught():
    calls = {rank: ring(rank, together=True) for rank in ALL}
    calls[1][1] = calls[1][1]._replace(bytes=4)
    with pytest.raises(MismatchError, match="meets"):
        replay(calls)
