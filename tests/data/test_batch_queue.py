"""Concatenating batches changes neither their samples nor their hashes."""

import pytest
import torch

from lightning_bounds.data._batch_queue import BatchQueue
from lightning_bounds.data._hashes import hash_samples
from lightning_bounds.data._training_hashes import TrainingHashes


def test_queue_concatenates_until_the_layout_changes():
    queue, x, y = BatchQueue(), torch.randn(7, 3), torch.arange(7)
    assert queue.add([{"x": x[:4]}, y[:4]], 4) == queue.add([{"x": x[4:]}, y[4:]], 3) == []
    (((inputs, target), size),) = queue.add([{"x": x[:, :2]}, y], 7)
    assert size == 7
    assert torch.equal(inputs["x"], x)
    assert torch.equal(target, y)
    assert [batch[0]["x"].shape for batch, _ in queue.flush()] == [(7, 2)]
    assert queue.flush() == []


def test_queue_limits_its_memory():
    queue = BatchQueue()
    sizes = [size for _ in range(9) for _, size in queue.add(torch.zeros(128, 1024), 128)]
    assert (sizes, queue.sample_count) == ([512, 512], 128)


def test_concatenation_keeps_its_dtype_under_autocast():
    queue = BatchQueue()
    queue.add(torch.ones(2, 2, dtype=torch.float16), 2)
    with torch.autocast("cpu", torch.bfloat16):
        assert queue.flush()[0][0].dtype == torch.float16


@pytest.mark.parametrize(
    "batch",
    [
        [torch.zeros(5, 4), torch.zeros(4)],
        [torch.zeros(4, 2), ["a", "b", "c", "d"]],
        [torch.zeros(4, 2), torch.tensor(1.0)],
        torch.eye(4).to_sparse(),
        torch.zeros(4, 2**17),
    ],
    ids=["time_first", "strings", "scalar", "sparse", "large"],
)
def test_queue_declines_other_batches(batch):
    assert not BatchQueue.accepts(batch, 4)


def test_training_hashes_precede_writes_to_the_batch():
    x, hashes = torch.randn(40, 5), TrainingHashes(None, hashes_content=True)
    expected = sorted(hash_samples([row[None], torch.zeros(1)], 1).item() for row in x)
    for inputs in x.split(8):
        hashes.add_batch([inputs, torch.zeros(8)], 8)
        inputs.zero_()
    assert hashes.content.flush_pending().sorted_values.tolist() == expected
