"""Tests that the masks of a report's examples are recorded on the device, with no host synchronization per batch."""

import numpy as np

from tests.bounds.test_report_examples import Segmenter, evaluate, make_segmentation_data
from tests.devices.test_bounds import get_library_syncs


def test_masks_match_cpu_with_no_sync_per_batch(device):
    def record_masks(model, batch_size):
        device.syncs.clear()
        masks = evaluate(model, data, batch_size=batch_size, cells=1).reader.masks.masks
        return masks, {
            key: count for key, count in get_library_syncs(device).items() if "_mask_recorder" in key
        }

    data = [tensor.to(device.device) for tensor in make_segmentation_data()[:2]]
    masks, syncs = record_masks(Segmenter().to(device.device), 3)
    assert syncs == {}
    np.testing.assert_array_equal(masks, record_masks(Segmenter(), 30)[0])
