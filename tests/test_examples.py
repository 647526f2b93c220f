"""Every example runs, on both backends."""

import runpy
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.usefixtures("backend")

EXAMPLES = Path(__file__).parent.parent / "examples"
ENDINGS = {
    "checks": [
        "offset 3 n 32",
        "check 1 / (i - offset) is inf",
        "check index[20] is 99, of 32",
        "bounds index 99 is outside a span of 32",
    ],
    "deformable_attention": ["output (2, 5, 24)"],
    "host_functions": ["the root is 8"],
    "leak_hunt": ["round 3", "step.cu:7 holds 352 blocks, and is growing"],
    "markers": ["1 at produce 41", "3 at wait_full 42"],
}


@pytest.mark.parametrize("name", sorted({*ENDINGS, *(path.stem for path in EXAMPLES.glob("*.py"))}))
def test_example(processes, name):
    code = "import runpy; runpy.run_path(sys.argv[1], run_name='__main__')"
    out, _ = processes.run(code, str(EXAMPLES / f"{name}.py"))
    assert out.splitlines()[-len(ENDINGS[name]) :] == ENDINGS[name]


def attention_and_its_levels():
    value, shapes, locations, weights, out = runpy.run_path(EXAMPLES / "deformable_attention.py")["run"]()  # fmt: skip
    maps = np.split(value, np.cumsum(shapes.prod(axis=1))[:-1], axis=1)
    maps = [m.reshape(len(m), *shape, *m.shape[2:]) for m, shape in zip(maps, shapes, strict=True)]
    return out, [(m, locations[:, :, :, i], weights[:, :, :, i]) for i, m in enumerate(maps)]


def test_attention_equals_a_sum_of_tent_functions_over_every_pixel():
    def tents(at, size):
        return np.maximum(0, 1 - abs(at[..., None] * size - (np.arange(size) + 0.5)))

    out, levels = attention_and_its_levels()
    wanted = sum(
        np.einsum("nyxmd,nqmpy,nqmpx,nqmp->nqmd", m, tents(at[..., 1], m.shape[1]), tents(at[..., 0], m.shape[2]), w)
        for m, at, w in levels
    )  # fmt: skip
    np.testing.assert_allclose(out, wanted.reshape(out.shape), atol=1e-4)


@pytest.mark.parametrize("backend", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_attention_equals_torchs_grid_sample(backend):
    torch = pytest.importorskip("torch")
    out, levels = attention_and_its_levels()
    wanted = 0
    for maps, at, weights in levels:
        images = torch.tensor(maps).permute(0, 3, 4, 1, 2).flatten(0, 1)
        grid = torch.tensor(at).transpose(1, 2).flatten(0, 1) * 2 - 1
        sampled = torch.nn.functional.grid_sample(images, grid, align_corners=False)
        sampled = sampled.unflatten(0, (len(maps), -1))
        wanted = wanted + torch.einsum("nmdqp,nqmp->nqmd", sampled, torch.tensor(weights))
    np.testing.assert_allclose(out, wanted.flatten(2).numpy(), atol=1e-4)
