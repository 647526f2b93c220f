"""Long template names are short for people and whole for programs. No device is `-`."""

import pytest

import hostcall
from exporting import page_of
from fake_device import MALLOC, FakeDevice
from hostcall.wire.jobs.notes import Site
from hostcall.wording.kernel_names import short_name
from support import hostcall_command, json_rows, under_run

LONG = f"lib::gemm<lib::Tile<{', '.join(['lib::Shape<128, 64>'] * 25)}>, float>"
SHORT = "lib::gemm<lib::Tile<...>, float>"


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        (None, "?"),
        (LONG, SHORT),
        (LONG[:300], "lib::gemm<lib::Tile<..."),
        ("step<Pair<int, float>>", "step<Pair<int, float>>"),
        ("long_" * 40 + "<int>", "long_" * 40 + "<int>"),
        ("plain_" * 40, "plain_" * 40),
        (f"k<{'1, ' * 99}1>", f"k<{'1, ' * 19}...>"),
    ],
    ids=["unknown", "nested", "cut off", "short", "long name", "no template", "flat"],
)
def test_only_long_template_arguments_are_abridged(name, shown):
    assert short_name(name) == shown


@pytest.fixture(scope="module")
def templated():
    with FakeDevice([Site(LONG, "k.cu", 1)]) as device:
        device.print(b"said\n")
        device.blocks(MALLOC, [(64, 8)])
    return device.id


@pytest.mark.parametrize("query", ["tail", "leaks", "allocs", "allocs --address=64"])
def test_people_get_the_short_name_and_json_the_whole(templated, query):
    shown = hostcall_command(*query.split(), templated).stdout.decode()
    assert SHORT in shown and "Shape" not in shown
    assert [row["kernel"] for row in json_rows(*query.split(), templated)] == [LONG]


def test_the_page_has_the_short_name(templated, client, tmp_path):
    shown = page_of(client, templated, tmp_path).text
    assert f"8 B in {SHORT}" in shown and "Shape" not in shown


def test_an_errors_text_is_short_and_its_attribute_whole(attach, client):
    job = attach()
    arguments = ", ".join(["Wrapped<Wrapped<float>>"] * 20)
    name = f"k<Wrapped<{arguments}>>"
    source = """template <class...> struct Wrapped {};
    template <class T> __global__ void k() { assert(0); }"""
    kernel = job.compile(source, name_expressions=[name])[name]
    kernel((1,), (1,))
    with pytest.raises(
        hostcall.KernelError, match=r"^a failed assert in k<Wrapped<\.\.\.> ?> at"
    ) as raised:
        job.synchronize()
    [group] = client.errors(job.id)
    assert raised.value.kernel == group.kernel and group.kernel.count("float") == 20


def test_a_run_with_no_device_shows_none():
    _, _, name = under_run("true")
    row = hostcall_command("ps", name).stdout.decode().splitlines()[1]
    assert row.split()[-3:] == ["-", "0", "0"]
    assert [(job["backend"], job["device"]) for job in json_rows("ps", name)] == [("none", 0)]
