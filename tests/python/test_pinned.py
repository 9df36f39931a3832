"""A handle follows its name and says so, or is pinned to one version."""

import signal

import pytest
import torch

import lossd
from lossd.torch import FusedLinearCrossEntropyLoss, logprobs
from servers import Server


@pytest.fixture
def heads(device):
    torch.manual_seed(0)
    return torch.randn(2, 50, 8, device=device)


def assert_reads(head, weight):
    hidden, ids = weight[:5].clone(), torch.arange(5, device=weight.device)
    want = (hidden @ weight.T).log_softmax(-1).diagonal()
    torch.testing.assert_close(logprobs(hidden, head, ids).logp, want, atol=1e-4, rtol=1e-4)


def test_each_handle_warns_once_of_new_content_and_then_describes_it(heads, client):
    first, second = client.put_head("followed", heads[0]), client.head("followed")
    with lossd.Client(client.address) as other:
        other.put_head("followed", heads[0])
        assert_reads(first, heads[0])  # the same content is no change
        newest = other.put_head("followed", heads[1], softcap=1e4)
    with pytest.warns(lossd.LossdWarning, match="'followed' has been replaced") as seen:
        FusedLinearCrossEntropyLoss()(first, heads[0, :2], torch.tensor([0, 1]).to(heads.device))
    assert len(seen) == 1
    assert (first.version, first.softcap) == (newest.version, 1e4)
    assert second.softcap is None
    assert_reads(first, heads[1])
    with pytest.warns(lossd.LossdWarning, match=f"version {newest.version}"):
        assert_reads(second, heads[1])
    client.drop_head(first)


def test_a_pinned_handle_reads_its_own_content_or_raises(heads, client):
    head = client.put_head("pinned", heads[0])
    pinned = head.pinned()
    assert_reads(pinned, heads[0])
    client.put_head("pinned", heads[1])
    with pytest.raises(lossd.Error, match=r"weight: head 'pinned'.*pinned to is gone") as caught:
        assert_reads(pinned, heads[0])
    assert caught.value.code == "failed_precondition"
    assert pinned.version == head.version
    client.put_head("pinned", heads[0])
    assert_reads(pinned, heads[0])
    assert_reads(head, heads[0])
    client.drop_head(pinned)
    with pytest.raises(lossd.Error, match="dropped"):
        assert_reads(pinned, heads[0])


def test_a_pin_is_to_the_content_since_a_new_server_counts_versions_anew(heads, device):
    with Server(device=device) as server, lossd.connect(server.address) as client:
        pinned = client.put_head("teacher", heads[0]).pinned()
        server.stop(signal.SIGKILL)
        with Server(device=device, listen=server.address):
            assert client.put_head("teacher", heads[1]).version == pinned.version
            with pytest.raises(lossd.Error, match="pinned to is gone"):
                assert_reads(pinned, heads[0])
