"""An error's text stays within its limit, and its reason crosses the wire."""

import pytest
import torch

import lossd
from raw import CALL, Wire, fails, with_input

# One word, many words, and characters of two to four bytes at every alignment.
VALUES = {
    "word": "n" * 20_000,
    "words": "a b " * 5_000,
    **{f"wide{shift}": "n" * shift + "é€😀" * 3_000 for shift in range(4)},
}


@pytest.mark.parametrize("value", VALUES.values(), ids=VALUES)
def test_a_long_value_is_cut_and_the_cause_stays(value, client):
    for call, field, cause in (
        (lambda: client.head(value), "name", "want one of the server's heads"),
        (lambda: client.put_head(value, torch.ones(2, 2)), "name", "want 1 to 128 letters"),
        (lambda: client.drop_head(value), "named_head", "want one that the server holds"),
        (lambda: lossd.connect("127.0.0.1:0", transport=value), "transport", "want auto, grpc"),
    ):
        with pytest.raises(lossd.Error) as raised:
            call()
        text = str(raised.value)
        assert len(text.encode()) <= 1024
        assert text.startswith(f"{field}: got '")
        assert cause in text
        assert "\N{REPLACEMENT CHARACTER}" not in text


@pytest.mark.parametrize("value", VALUES.values(), ids=VALUES)
def test_errors_made_in_python_are_cut_too(value):
    text = str(lossd.InvalidArgumentError(f"x: got {value}, want less than {value}"))
    assert len(text.encode()) <= 1024
    assert text.startswith(f"x: got {value[:20]}")
    assert text.endswith(value[-20:])
    assert " " in value or ", want less than " in text


def test_a_reason_is_sent_only_for_what_it_names(shared_server):
    wire = Wire(shared_server("cpu").address)
    with fails("NOT_FOUND", "lease: got 'gone'", "LEASE_NOT_FOUND"):
        wire.stream("Forward", {"lease": "gone", "call": CALL})
    with fails("NOT_FOUND", "named_head: got 'gone'", "NAMED_HEAD_NOT_FOUND"):
        wire.call("Compute", {"call": with_input("lin_weight", {"named_head": "gone"})})
    with fails("NOT_FOUND", "step: got 9") as raised:
        wire.stream("Backward", {"step": 9})
    assert not raised.value.trailing_metadata()
    wire.close()
