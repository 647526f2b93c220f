"""Which line of a chain of inlined calls is the user's."""

import pytest

from hostcall.instrument.places import Place, users

THRUST = "/opt/cuda/targets/x86_64-linux/include/cccl/thrust/memory.h"


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        (["/p/include/cuda_utils.cuh", "/p/k.cu"], 0),
        (["/p/include/cuda/helpers.cuh", "/p/k.cu"], 0),
        (["/env/include/cuda_fp16.hpp", "/p/k.cu"], 1),
        ([THRUST, "/p/k.cu"], 1),
        ([THRUST, "/vendor/p/k.cu"], 1),
        (["/p/extern/RAJA/View.hpp", "/p/k.cu", "/p/extern/RAJA/forall.hpp"], 1),
        (["/external/p/util.h", "/external/p/k.cu"], 0),
        (["/external/p/third_party/mesh.h", "/external/p/k.cu"], 1),
        ([THRUST, THRUST], 0),
    ],
)
def test_the_users_own(files, wanted):
    chain = [Place(file, line, "") for line, file in enumerate(files, 1)]
    assert users(chain, False, False) == chain[wanted]


def test_a_call_with_no_lines_has_no_place():
    assert users([], True, False) is None
