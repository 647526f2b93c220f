"""JAX, and a Pallas kernel that prints."""

import os

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
from jax.experimental import pallas
from jax.experimental.pallas import triton


def double(source, result):
    pallas.debug_print("in pallas")
    result[...] = 2 * source[...]


x = jax.numpy.arange(64.0)
gradient = jax.jit(jax.grad(lambda x: (jax.numpy.outer(x, x) @ x).sum()))(x)
options = triton.CompilerParams(num_warps=1)
shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
doubled = pallas.pallas_call(double, out_shape=shape, compiler_params=options)(x)
print(float(gradient.sum()), float(doubled.sum()))
