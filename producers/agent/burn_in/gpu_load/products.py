"""Matrix products, timed and checked in three ways: by known answers, by their own repeats and between GPUs."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Mapping
from statistics import median
from typing import NamedTuple

from .device import Array, Gpu, WrongAnswer, expect_equal
from .matrices import SMALLEST_SIDE, Factors, Matrices

BATCH_SECONDS = 0.2  # the CPU waits for the GPU once in this time
BATCHES = 5
_LONGEST_PRODUCT_SECONDS = 0.5  # a GPU that drives a display ends a kernel that runs for seconds
_MOST_PAIRS = 500
_THROUGH_PRIVATE_CALLS = ("fp8", "int8")


class Repeats(NamedTuple):
    side: int
    products: int
    tflops: float
    digest: str  # of the products' bits


def fitting_side(gpu: Gpu, matrices: Matrices, precision: str, largest: int) -> int:
    """One that is less than `largest` still takes long enough to keep the whole GPU busy."""
    side = SMALLEST_SIDE
    while side < largest:
        factors = matrices.random(gpu, precision, side)
        # The first try loads the kernel, and any may be held up by the CPU.
        if not any(8 * _product_seconds(gpu, factors, precision) <= _LONGEST_PRODUCT_SECONDS for _ in range(5)):
            break
        side *= 2
    return side


def check_known_answers(gpu: Gpu, matrices: Matrices, precision: str, side: int, stage: str) -> None:
    (lefts, right), answer, first_rows = matrices.exact(gpu, precision, side)
    product = gpu.multiply(lefts[0], right, precision)
    found = gpu.download(product[: len(first_rows)])
    wrong = int((found != first_rows).sum())
    # Some releases of cuBLAS have given nonsense through these calls. A GPU that bad fails in another precision.
    if precision in _THROUGH_PRIVATE_CALLS and wrong > found.size // 2:
        raise NotImplementedError("the library's answers bear no relation to the right ones")
    expect_equal(gpu, product, answer, f"the known answers of {stage}")
    if wrong:  # the GPU has judged itself so far
        raise WrongAnswer(f"GPU {gpu.index}: {wrong} wrong in the known answers of {stage} that the CPU checked")
    del product
    expect_equal(gpu, gpu.multiply(lefts[1], right, precision), -answer, f"the known answers of {stage}")


def repeat(gpu: Gpu, matrices: Matrices, precision: str, side: int, seconds: float, stage: str) -> Repeats:
    """Multiplies back to back. Summing a product's bits costs one read of it. Sums are compared by the batch."""
    factors = matrices.random(gpu, precision, side) if gpu.is_repeatable else matrices.exact(gpu, precision, side)[0]

    def sums(pairs: int) -> Array:
        each = [gpu.row_sums(gpu.multiply(left, factors.right, precision)) for left in factors.lefts * pairs]
        return gpu.stack(each).reshape(pairs, 2, side)

    first = sums(1)
    pairs, products, deadline = 1, 2, time.monotonic() + seconds
    product_seconds: list[float] = []
    while len(product_seconds) <= BATCHES or time.monotonic() < deadline:
        gpu.synchronize()
        began = time.perf_counter()
        expect_equal(gpu, sums(pairs), first, f"the repeats of {stage}")
        product_seconds.append((time.perf_counter() - began) / (2 * pairs))
        products += 2 * pairs
        pairs = min(max(round(BATCH_SECONDS / (2 * product_seconds[-1])), 1), _MOST_PAIRS)
    tflops = 2 * side**3 / median(product_seconds[1:]) / 1e12
    return Repeats(side, products, tflops, hashlib.sha256(gpu.download(first).tobytes()).hexdigest())


def disagreements(results: Mapping[Gpu, Repeats], stage: str) -> list[str]:
    """A majority names the odd ones out. Without one, nobody can say which GPU is right."""
    alike: dict[tuple[str, int], dict[str, list[int]]] = {}
    for gpu, result in results.items():
        alike.setdefault((gpu.kind, result.side), {}).setdefault(result.digest, []).append(gpu.index)
    found = []
    for by_digest in alike.values():
        most, *others = sorted(by_digest.values(), key=len, reverse=True)
        odd = sorted(index for group in others for index in group)
        if len(most) > len(odd):
            found += [f"GPU {index}: differs from {len(most)} similar GPUs in {stage}" for index in odd]
        else:
            found.append(f"GPU {', '.join(map(str, sorted(most + odd)))}: differ from each other in {stage}")
    return found


def _product_seconds(gpu: Gpu, factors: Factors, precision: str) -> float:
    gpu.synchronize()
    began = time.perf_counter()
    gpu.multiply(factors.lefts[0], factors.right, precision)
    gpu.synchronize()
    return time.perf_counter() - began
