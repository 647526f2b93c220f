"""A kernel delegates multi-scale deformable attention to numpy, which works on shared arrays.

value [N,S,M,D] holds L feature maps, whose (height, width) are in shapes [L,2]. Each query and head
samples P points of each map, at locations [N,Q,M,L,P,2] given as (x, y) in 0..1, and adds them up
with weights [N,Q,M,L,P]. Sampling is bilinear, with zero padding and pixel centres at half steps.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import hostcall

Array = NDArray[Any]

SOURCE = r"""
#include <hostcall.cuh>

// A block for each item of the batch. It scales its values, and has the host do the rest.
__global__ void attend(float* value, int* shapes, float* locations, float* weights, float* out,
                       int S, int M, int D, int L, int Q, int P, float scale) {
  size_t n = blockIdx.x, values = S * M * D, points = Q * M * L * P, outputs = Q * M * D;
  for (int i = threadIdx.x; i < values; i += blockDim.x) value[n * values + i] *= scale;
  auto done = hc::call_block(
      "attention", hc::span(value + n * values, values), hc::span(shapes, L * 2),
      hc::span(locations + n * points * 2, points * 2), hc::span(weights + n * points, points),
      hc::span(out + n * outputs, outputs), M, P);
  assert(done.ok());
  for (int i = threadIdx.x; i < outputs; i += blockDim.x) out[n * outputs + i] /= scale;
}
"""


def attention(
    value: Array,
    shapes: Array,
    locations: Array,
    weights: Array,
    out: Array,
    heads: int,
    points: int,
) -> None:
    """For one item of the batch. Spans arrive flat."""
    shapes = shapes.reshape(-1, 2)
    value = value.reshape(shapes.prod(axis=1).sum(), heads, -1)
    weights = weights.reshape(-1, heads, len(shapes), points)
    locations = locations.reshape(*weights.shape, 2)
    total, head, start = np.zeros((len(weights), *value.shape[1:])), np.arange(heads)[:, None], 0
    for level, (height, width) in enumerate(shapes):
        x, y = np.moveaxis(locations[:, :, level] * (width, height) - 0.5, -1, 0)
        for row in (np.floor(y), np.floor(y) + 1):
            for column in (np.floor(x), np.floor(x) + 1):
                inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
                share = (1 - abs(x - column)) * (1 - abs(y - row)) * inside * weights[:, :, level]
                pixel = start + np.where(inside, row * width + column, 0).astype(int)
                total += (value[pixel, head] * share[..., None]).sum(axis=2)
        start += height * width
    out[:] = total.ravel()


def run() -> tuple[Array, ...]:
    """The four inputs and the output, [N,Q,M*D]."""
    levels, rng = np.array([[6, 4], [3, 5], [1, 2]]), np.random.default_rng(0)
    n, s, m, d, q, p = 2, int(levels.prod(axis=1).sum()), 3, 8, 5, 4
    with hostcall.attach("attention") as job:
        job.function("void(float32[], int32[], float32[], float32[], float32[], int32, int32)")(
            attention
        )
        value, shapes = job.shared((n, s, m, d), "f4"), job.shared(levels.shape, "i4")
        weights, out = job.shared((n, q, m, len(levels), p), "f4"), job.shared((n, q, m * d), "f4")
        locations = job.shared((*weights.shape, 2), "f4")
        value[:], shapes[:] = rng.normal(size=value.shape), levels
        locations[:], weights[:] = rng.random(locations.shape), rng.random(weights.shape)
        original = value.copy()
        arguments = (value, shapes, locations, weights, out, s, m, d, len(levels), q, p, 4.0)
        job.compile(SOURCE)["attend"]((n,), (64,), arguments)
    return original, shapes, locations, weights, out


if __name__ == "__main__":
    print("output", run()[-1].shape)
