"""The cloning example gets the same samples from both loaders, and learns."""

import pytest
import torch

from examples import chunked_cloning


def samples(epoch):
    """An epoch's batch sizes, and its columns in an order that does not depend on the shuffle."""
    batches = list(epoch())
    images, actions, valid = (torch.cat(column) for column in zip(*batches, strict=True))
    order = sorted(range(len(actions)), key=lambda i: actions[i].tolist())
    return [len(batch[0]) for batch in batches], images[order], actions[order], valid[order]


def test_both_loaders_give_the_same_samples():
    torch.manual_seed(0)
    episodes, cpu = chunked_cloning.demonstrate(6), torch.device("cpu")
    ours = samples(chunked_cloning.from_buffer(episodes, cpu))
    torch.testing.assert_close(ours, samples(chunked_cloning.from_dataloader(episodes, cpu)))
    sizes, _, _, valid = ours
    assert len(sizes) > 1 and sum(sizes) == sum(len(episode["action"]) for episode in episodes)
    assert (~valid[:, 1]).sum() == len(episodes)


@pytest.mark.parametrize("loader", ["buffer", "dataloader"])
def test_it_prints_its_success_rate_and_epoch_time(loader, capsys):
    solved = chunked_cloning.main(["--loader", loader, "--demonstrations=2", "--epochs=1", "--trials=2"])
    printed = capsys.readouterr().out
    assert f"Solved {solved:.1%} of 2" in printed and f"from the {loader}: " in printed


@pytest.mark.slow
def test_the_policy_learns():
    assert chunked_cloning.main([]) >= chunked_cloning.GOAL
