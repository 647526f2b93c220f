"""Healthy programs on a GPU that could be taken for failing ones, or be made to fail."""

import pytest

from real_programs import NATIVE, built, python
from support import PROGRAMS, under_run

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]


@pytest.fixture
def check_healthy(client, processes, tmp_path):
    """The plain program runs meanwhile. Each has empty caches, so that both tune their kernels."""

    def check(*command):
        def with_caches(name):
            variables = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
            return ["env", *(f"{each}={tmp_path / name / each}" for each in variables), *command]

        plain = processes.spawn([*map(str, with_caches("plain"))])
        out, err, name = under_run(*with_caches("watched"), flags=["--check"])
        plain_out, plain_err = plain.communicate()
        assert plain.returncode == 0 and plain_out.endswith("done\n"), (plain_out, plain_err)
        assert out.endswith("done\n") and "0 errors" in err, out + err
        found = client.why(name)
        assert found.kind == "none" and not client.errors(name), f"{found}\n{err}"
        states = {row.state for row in client.launches(name, n=1000)}
        assert states - {"failed"} == {"done"}, err  # the driver may refuse what a tuner tries

    return check


@pytest.mark.parametrize(
    "habit",
    ["triton_autotuner", "cudnn_benchmark", "max_autotune", "capture_beside_a_thread", "profiler"],
)
def test_a_torch_program(check_healthy, habit):
    check_healthy(*python("frameworks/with_healthy_habits.py", "torch"), habit)


def test_captures_in_the_global_mode_from_several_threads(check_healthy, tmp_path):
    check_healthy(built(tmp_path, PROGRAMS / "cuda/captures.cu", NATIVE))
