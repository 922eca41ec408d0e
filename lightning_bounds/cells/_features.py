"""Feature vectors for Voronoi cells: pooled inputs, and the outputs of an encoder or a layer."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.data._arrays import as_tensor
from lightning_bounds.data._batches import Batch, is_pair
from lightning_bounds.scoring._steps import Model, call_with_keywords, takes_keywords

_IMAGE_SIDE, _VOLUME_SIDE = 8, 4


def has_meaningful_distances(inputs: Batch) -> bool:
    """Return whether Euclidean distances between ``inputs`` are meaningful. Between token ids they are not."""
    if not isinstance(inputs, Tensor) or inputs.layout != torch.strided or not 1 <= inputs.ndim <= 5:
        return False
    return inputs.is_floating_point() or inputs.dtype in (torch.uint8, torch.bool) or inputs.ndim >= 4


def choose_pooling_grid(inputs: Tensor) -> tuple[int, ...]:
    """Return the sizes to which the last axes of ``inputs`` are pooled. Vectors keep their length."""
    sizes = _to_channels_first(inputs).shape[1:]
    if len(sizes) == 1:
        return tuple(sizes)
    side, axis_count = (_VOLUME_SIDE, 3) if len(sizes) == 4 else (_IMAGE_SIDE, 2)
    return tuple(min(side, size) for size in sizes[-axis_count:])


def pool_inputs(inputs: Tensor, grid: tuple[int, ...]) -> Tensor:
    """Average-pool the last axes of ``inputs`` to ``grid``, and flatten each sample to a vector."""
    values = _to_channels_first(inputs)
    values = values if values.dtype == torch.float64 else values.float()
    if values.is_mps:  # Adaptive pooling on MPS supports neither 3D inputs nor non-divisible sizes.
        for axis, size in enumerate(grid, -len(grid)):
            values = _pool_axis(values, axis, size)
    elif values.shape[-len(grid) :] != grid:
        pool: Any = (F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d)[len(grid) - 1]
        values = pool(values, grid)
    return values.flatten(1)


def call_encoder(encoder: Callable[..., Batch], inputs: Batch) -> Batch:
    """Call ``encoder`` on ``inputs``. A dict is passed as keywords to a module that takes them, as in Hugging Face."""
    if isinstance(encoder, nn.Module) and takes_keywords(encoder, inputs):
        return call_with_keywords(encoder, inputs, excluded_key="labels")
    return encoder(inputs)


def to_feature_vectors(output: Batch, batch: Batch) -> Tensor:
    """Reduce the ``output`` of a layer or an encoder to one vector for each sample.

    A feature map is averaged over its positions, and a sequence over its tokens, with the ``attention_mask`` of
    ``batch`` if it has one.
    """
    while isinstance(output, tuple | list | Mapping):
        output = next(iter(output.values() if isinstance(output, Mapping) else output))
    features = as_tensor(output).float()
    if features.ndim > 3:
        return features.flatten(2).mean(2)
    if features.ndim < 3:
        return features.reshape(len(features), -1).clone()  # The next layer may modify its input in place.
    inputs = batch[0] if is_pair(batch) else batch
    mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
    if mask is None or mask.shape != features.shape[:2]:
        return features.mean(1)
    return (features * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def find_layer(model: Model, name: str) -> nn.Module:
    """Return the submodule ``name`` of ``model``, or raise ``LightningBoundsError`` if there is none."""
    layers = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
    if name not in layers:
        shallowest_names = sorted(filter(None, layers), key=lambda layer: layer.count("."))[:20]
        raise LightningBoundsError(
            f"FeatureCells names the layer {name!r}, which the model lacks. It has {shallowest_names}."
        )
    return layers[name]


@contextmanager
def capture_layer_features(model: Model, names: list[str], batch: Batch) -> Iterator[dict[str, Tensor]]:
    """Yield a dict that receives the feature vectors from the first call of each layer in ``names`` in the block.

    Raise ``LightningBoundsError`` after the block if one of the layers was not called.
    """
    features: dict[str, Tensor] = {}

    def register_hook(name: str) -> Any:
        def store_features(layer: nn.Module, args: Any, output: Batch) -> None:
            if name not in features:
                features[name] = to_feature_vectors(output, batch)

        return find_layer(model, name).register_forward_hook(store_features)

    hooks = [register_hook(name) for name in names]
    try:
        yield features
    finally:
        for hook in hooks:
            hook.remove()
    if uncalled_names := set(names) - set(features):
        raise LightningBoundsError(
            f"The layer {uncalled_names.pop()!r} was not called while scoring a batch. Name another layer."
        )


def _pool_axis(values: Tensor, axis: int, size: int) -> Tensor:
    """Average-pool ``axis`` of ``values`` to ``size``, with the windows of torch's adaptive pooling."""
    length = values.shape[axis]
    if length == size:
        return values
    starts = torch.arange(size, device=values.device) * length // size
    ends = (torch.arange(1, size + 1, device=values.device) * length + size - 1) // size
    indices = starts[:, None] + torch.arange(-(-length // size) + 1, device=values.device)
    windows = values.movedim(axis, -1)[..., indices.clamp(max=length - 1)]
    return (windows.where(indices < ends[:, None], 0).sum(-1) / (ends - starts)).movedim(-1, axis)


def _to_channels_first(inputs: Tensor) -> Tensor:
    """Move the channels of channels-last images to axis 1, and give 1-dimensional ``inputs`` a feature axis."""
    if inputs.ndim == 4 and inputs.shape[3] <= 4 < inputs.shape[1]:
        return inputs.permute(0, 3, 1, 2)
    return inputs[:, None] if inputs.ndim == 1 else inputs
