"""Exact int8 matrix products, with the fastest kernel of each device.

Each ``build_*_product`` function takes int8 ``weights`` from -64 to 64, with one row for each output, and integer
``offsets``. It returns the function ``codes -> offsets - 2 * codes @ weights.T``, for codes from 0 to 127. The offsets
and the results must stay below 2^14 times the number of features. The result has the cheapest dtype that represents it
exactly.
"""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

ProductFunction = Callable[[Tensor], Tensor]
ProductBuilder = Callable[[Tensor, Tensor], ProductFunction]

# The maximum numbers of byte products whose sum is exact in float32 and in int32.
_MAX_FLOAT32_TERMS, MAX_INT32_TERMS = 2**11, 2**18
# Below this many multiplications per row, calling oneDNN costs more than it saves.
_MIN_ONEDNN_PRODUCTS = 2**15


def build_exact_product(weights: Tensor, offsets: Tensor) -> ProductFunction:
    """Return the fastest exact product for the device and the size of ``weights``."""
    if weights.is_cuda:
        return _GpuProduct(weights, offsets)
    uses_onednn = (
        weights.is_cpu and estimate_integer_speedup() > 1 and weights.numel() >= _MIN_ONEDNN_PRODUCTS
    )
    return (build_onednn_product if uses_onednn else build_float_product)(weights, offsets)


@cache
def estimate_integer_speedup() -> int:
    """Return the approximate speedup of oneDNN's int8 product over AVX2 float32 on this CPU, or 1 if it has none."""
    capability = torch.backends.cpu.get_cpu_capability()
    if not torch.backends.mkldnn.is_available() or capability not in ("AVX2", "AVX512"):
        return 1
    if capability == "AVX2" or not torch.cpu._is_vnni_supported():
        return 2
    return 24 if torch.cpu._is_amx_tile_supported() else 8


def build_float_product(weights: Tensor, offsets: Tensor) -> ProductFunction:
    """Return the product in float32, for any device.

    TF32 and bfloat16 also represent 7-bit integers exactly, so torch's matmul precision does not affect it.
    """

    def build_kernel(weights: Tensor, offsets: Tensor) -> ProductFunction:
        columns = -2 * weights.float().T
        return lambda codes: (codes @ columns).add_(offsets)

    return _apply_float32_kernel(build_kernel, weights, offsets)


def build_onednn_product(weights: Tensor, offsets: Tensor) -> ProductFunction:
    """Return the product with oneDNN, for x86. Without VNNI, ``torch._int_mm`` is 30 times slower than float32."""

    def build_kernel(weights: Tensor, offsets: Tensor) -> ProductFunction:
        packed = torch.ops.onednn.qlinear_prepack(weights.neg().contiguous(), None)
        scale, zero = torch.full((1,), 2, dtype=torch.float32), torch.zeros(1, dtype=torch.int64)
        return lambda codes: torch.ops.onednn.qlinear_pointwise(
            codes.to(torch.uint8), 1.0, 0, packed, scale, zero, offsets, 1.0, 0, torch.float32, "none", [], ""
        )

    return _apply_float32_kernel(build_kernel, weights, offsets)


def build_tensor_core_product(weights: Tensor, offsets: Tensor) -> ProductFunction:
    """Return the product with ``torch._int_mm``, for CUDA.

    The operands are padded, since it rejects small or unaligned sizes and any layout but row-major times column-major.
    """

    def build_slice_product(weights: Tensor) -> ProductFunction:
        output_count, feature_count = weights.shape
        columns = F.pad(weights, (0, -feature_count % 16, 0, -output_count % 16)).contiguous().T

        def multiply_codes(codes: Tensor) -> Tensor:
            padded = F.pad(codes.to(torch.int8), (0, -feature_count % 16, 0, -len(codes) % 32)).contiguous()
            return torch._int_mm(padded, columns)[: len(codes), :output_count]

        return multiply_codes

    return _sum_over_slices(build_slice_product, MAX_INT32_TERMS, -2, weights, offsets)


class _GpuProduct:
    """A CUDA product that uses int8 until cuBLAS rejects a call, and float32 from then on.

    There is no known rule for which GPUs and sizes cuBLAS supports.
    """

    def __init__(self, weights: Tensor, offsets: Tensor) -> None:
        self.operands, self.has_fallen_back = (weights, offsets), False
        self.product = build_tensor_core_product(weights, offsets)

    def __call__(self, codes: Tensor) -> Tensor:
        try:
            return self.product(codes)
        except RuntimeError as error:
            if self.has_fallen_back or isinstance(error, torch.OutOfMemoryError):
                raise
        self.product, self.has_fallen_back = build_float_product(*self.operands), True
        return self.product(codes)


def _apply_float32_kernel(kernel: ProductBuilder, weights: Tensor, offsets: Tensor) -> ProductFunction:
    """Apply a float32 ``kernel``, to slices of the features if its sums could exceed the exact range of 2^24."""
    if weights.shape[1] <= 2**10:
        return kernel(weights, offsets.float())
    zeros = torch.zeros_like(offsets, dtype=torch.float32)
    return _sum_over_slices(lambda part: kernel(part, zeros), _MAX_FLOAT32_TERMS, 1, weights, offsets)


def _sum_over_slices(
    build_slice_product: Callable[[Tensor], ProductFunction],
    slice_width: int,
    factor: int,
    weights: Tensor,
    offsets: Tensor,
) -> ProductFunction:
    """Return a function that adds to ``offsets``, in integers, ``factor`` times the product of each feature slice.

    ``build_slice_product`` is called on each slice of ``slice_width`` columns of ``weights``.
    """
    products = [build_slice_product(part) for part in weights.split(slice_width, dim=1)]
    offsets = offsets.to(torch.int32 if weights.shape[1] <= 2**16 else torch.int64)

    def sum_products(codes: Tensor) -> Tensor:
        sums = offsets
        for product, part in zip(products, codes.split(slice_width, dim=1), strict=True):
            dots = product(part).to(sums.dtype)
            sums = torch.add(sums, dots, alpha=factor, out=dots)
        return sums

    return sum_products
