import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import gpu_sharing
import hostcall
from exporting import run_two_ranks
from fake_driver.fixtures import built_once, fake, fake_folder, fake_libraries, pass_self_check  # noqa: F401
from hostcall.devices import selection
from hostcall_client import Client
from support import Daemon, Processes

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Parts of the names of the tests that take many seconds. They start first, and --quick omits them.
SLOW = (
    "test_sanitizers.py",
    "test_a_model_from_aot_inductor",
    "test_an_index_out_of_range_under_torch_compile",
    "max_autotune",
    "test_fifty_kills",
    "test_many_ranks.py",
    "test_running_jobs_give_up_even",
    "test_racing_clients",
    "test_nvcc_for_two_architectures",
    "test_nvcc_with_separate_compilation",
)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the first test of each file")


def pytest_configure(config):
    for name in (
        "RANK",
        "TORCHELASTIC_RUN_ID",
        "SLURM_JOB_ID",
        "SLURM_PROCID",
        "HOSTCALL_BACKEND",
        "HOSTCALL_CONNECT",
    ):
        os.environ.pop(name, None)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # or its threads spin at each import of numpy
    if not hasattr(config, "workerinput"):  # the workers of pytest-xdist inherit these
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's `&` has it ignored
        os.environ["HOSTCALL_CACHE"] = cache = tempfile.mkdtemp(prefix="hostcall-cache-")
        os.environ["XDG_CONFIG_HOME"] = cache  # which has no settings of the developer's
        config.add_cleanup(lambda: shutil.rmtree(cache))


@pytest.hookimpl(trylast=True)  # after -k and -m have chosen
def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        quick = first_of_each_file(item for item in items if not is_slow(item))
        config.hook.pytest_deselected(items=[item for item in items if item not in quick])
        items[:] = quick
    # A slow test that started last would leave the other cores idle.
    items.sort(key=is_slow, reverse=True)


def is_slow(item):
    return any(part in item.nodeid for part in SLOW)


def first_of_each_file(items):
    first = {}
    for item in items:
        first.setdefault(item.path, item)
    return [*first.values()]


@pytest.hookimpl(wrapper=True, tryfirst=True)  # so that waiting is no part of the test's timeout
def pytest_runtest_protocol(item):
    if not item.get_closest_marker("gpu"):
        return (yield)
    with gpu_sharing.turn(os.environ["HOSTCALL_CACHE"], bool(item.get_closest_marker("alone"))):
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if obstacle := selection.cuda_obstacle():
            pytest.skip(obstacle)
        # Before all GPU tests, since the driver can miss its assert on a crowded card.
        built_once(Path(os.environ["HOSTCALL_CACHE"]), pass_self_check)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    """Runs the test on both backends, as the default of this process and of its children."""
    monkeypatch.setenv("HOSTCALL_BACKEND", request.param)
    return request.param


@pytest.fixture(autouse=True)
def default_backend(request, monkeypatch):
    if "backend" not in request.fixturenames:
        gpu = request.node.get_closest_marker("gpu")
        monkeypatch.setenv("HOSTCALL_BACKEND", "cuda" if gpu else "cpu")


@pytest.fixture(scope="session", autouse=True)
def shared_daemon(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    os.environ["HOSTCALL_HOME"] = str(home)
    with Daemon(home) as daemon:
        yield daemon
    Daemon.stop_whoever_serves(home)  # a process that has outlived its test may have started one
    shutil.rmtree(home, ignore_errors=True)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home of the test's own, with no daemon yet."""
    path = Path(tmp_path, "home")
    monkeypatch.setenv("HOSTCALL_HOME", str(path))
    yield path
    Daemon.stop_whoever_serves(path)


@pytest.fixture
def daemon(home, request):
    """A daemon that the test may stop or kill, with the flags of its `serve` marker."""
    marker = request.node.get_closest_marker("serve")
    with Daemon(home, *(marker.args if marker else ())) as daemon:
        yield daemon


@pytest.fixture
def client(request):
    if "daemon" in request.fixturenames:
        request.getfixturevalue("daemon")
    elif "home" in request.fixturenames:
        request.getfixturevalue("home")
    with Client() as client:
        yield client


@pytest.fixture
def attach(client):
    jobs = []

    def attach(name="test", **options):
        jobs.append(hostcall.attach(name, **{"echo": False, **options}))
        return jobs[-1]

    yield attach
    for job in jobs:
        job.close()


@pytest.fixture
def job(attach):
    return attach()


@pytest.fixture
def processes(client):
    with Processes() as processes:
        yield processes


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The name of two ranks that have printed, failed, leaked and set a mark."""
    return run_two_ranks(tmp_path_factory.mktemp("source"))
