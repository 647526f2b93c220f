"""printf, from a kernel's source to a client, on both backends."""

import contextlib
import io
import time

import numpy as np
import pytest

from hostcall_client import Client, Line
from support import build, numbers, output, print_numbers

pytestmark = pytest.mark.usefixtures("backend")


def run(job, client, body, grid=(1,), block=(1,)):
    build(job, f'extern "C" __global__ void k(int zero) {{ {body} }}')["k"](grid, block, (0,))
    job.synchronize()
    return output(client, job)


def test_a_line_names_its_kernel_site_and_thread(job, client):
    module = build(
        job,
        """namespace sim { template <class T> __global__ void step(T x) {
          if (blockIdx.y == 2 && threadIdx.z == 1 && threadIdx.x == 3) printf("x=%d\\n", x);
        } }""",
        name_expressions=["sim::step<int>"],
    )
    before = time.time()
    module["sim::step<int>"]((1, 3), (4, 1, 2), (np.int32(7),))
    job.synchronize()
    [line] = client.tail(job.id)
    assert (line.kernel, line.file, line.line) == ("sim::step<int>", "test.cu", 2)
    assert (line.block, line.thread, line.text) == ((0, 2, 0), (3, 0, 1), "x=7")
    assert before - 0.01 < line.time < time.time() + 0.01


def test_waiting_loses_nothing_through_a_small_ring(attach, client):
    job = attach(ring_bytes=64 << 10)
    print_numbers(job, 200_000)
    job.synchronize()
    assert numbers(client, job) == list(range(200_000))


def test_many_laps_under_a_full_grid(attach, client, backend):
    blocks, rounds = (4096, 4) if backend == "cuda" else (64, 8)
    job = attach(ring_bytes=1 << 20)
    source = """extern "C" __global__ void laps(int rounds) {
      for (int round = 0; round < rounds; round++) {
        long long check = ID * 1000003ll + round;
        if (round % 2) printf("%d %d %lld\\n", ID, round, check);
        else printf("%d %d%s%lld\\n", ID, round, "        " + ID % 8, check);
      }
    }"""
    build(job, source)["laps"]((blocks,), (256,), (rounds,))
    job.synchronize()
    thread, round, check = np.fromstring(output(client, job), np.int64, sep=" ").reshape(-1, 3).T
    assert (check == thread * 1000003 + round).all()
    by_thread = np.argsort(thread, kind="stable")
    assert np.array_equal(thread[by_thread], np.repeat(np.arange(blocks * 256), rounds))
    assert np.array_equal(round[by_thread], np.tile(np.arange(rounds), blocks * 256))


def test_no_argument_shifts(job, client):
    printed = run(
        job,
        client,
        r"""size_t size = (5ull << 32) + zero; ptrdiff_t d = zero - 3;
        long long lowest = -9223372036854775807ll - 1 + zero;
        printf("%zu %td %lld %d\n", size, d, lowest, 42);
        printf("%zu %s %td %lld %d\n", size, "s", d, lowest, 42);
        printf("%hhd %c %hu %5.2f|%-*d|%.*f %% %#x %p\n", 300, 'c', 70000, 1.f / 3, 4, 7, 1, .25, 255,
               (void*)16);
        printf("%.2s|%*.*s|%ls|%lc|%jd\n", "abc", 4, 1, "xyz", L"gr\u00fcn", 0x20ac, -1l);""",
    )
    assert printed.decode().splitlines() == [
        "21474836480 -3 -9223372036854775808 42",
        "21474836480 s -3 -9223372036854775808 42",
        "44 c 4464  0.33|7   |0.2 % 0xff 0x10",
        "ab|   x|grün|€|-1",
    ]


@pytest.mark.parametrize("count", [16, 17, 40])
def test_many_arguments(job, client, count):
    arguments = ", ".join(f"threadIdx.x + {i}.5" for i in range(count))
    printed = run(job, client, f'printf("{"%.1f " * count}\\n", {arguments});', block=(40,))
    wanted = ["".join(f"{t + i}.5 " for i in range(count)) for t in range(40)]
    assert sorted(printed.decode().splitlines()) == sorted(wanted)


def test_printf_returns_what_cudas_does(job, client):
    body = r"""int a = printf("a"), b = printf("%d%*d", 1, 1, 2), c = printf("%s", "");
    printf(" %d %d %d", a, b, c);"""
    assert run(job, client, body) == b"a12 0 3 1"


def test_pieces_are_whole_and_joined_by_thread(job, client):
    body = r"""printf("row %d:", ID);
    for (int i = 0; i < 3; i++) { __syncthreads(); printf(" %d", ID * 10 + i); }
    printf("\n");"""
    raw = run(job, client, body, block=(64,))
    assert b"row 63: 630 631" not in raw  # they did interleave
    wanted = [f"row {t}: {t * 10} {t * 10 + 1} {t * 10 + 2}" for t in range(64)]
    assert [line.text for line in client.tail(job.id, sort=True)] == wanted
    last = {line.text for line in client.tail(job.id, n=3)}
    assert len(last) == 3 and last < set(wanted)


def test_odd_lanes_of_a_partial_warp_choose_their_formats(job, client):
    body = r"""int t = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    const char* formats[] = {"a %d %d\n", "b %x %o\n", "c %5d|%-3u|\n"};
    if (t % 2) printf(formats[(t + zero) % 3], t, t * t);"""
    run(job, client, body, grid=(1, 1, 2), block=(3, 5, 3))
    formats = ["a %d %d", "b %x %o", "c %5d|%-3u|"]
    assert [(x.block, x.thread, x.text) for x in client.tail(job.id, sort=True)] == [
        ((0, 0, z), (t % 3, t // 3 % 5, t // 15), formats[t % 3] % (t, t * t))
        for z in range(2)
        for t in range(1, 45, 2)
    ]


def test_a_shared_function_is_charged_to_the_running_kernel(job, client):
    module = build(
        job,
        r"""__device__ __noinline__ void say(int n) { printf("%d\n", n); }
        struct Base { __device__ virtual void speak(int n) { printf("%d\n", n); } };
        struct Loud : Base { __device__ void speak(int n) override { printf("%d!\n", n); } };
        __device__ void speak(int n) { Base b; Loud l; Base* volatile p = n > 4 ? &l : &b; p->speak(n); }
        __global__ void first(int n) { say(n); }
        __global__ void second(int n) { say(n); }
        __global__ void third(int n) { speak(n); }
        __global__ void fourth(int n) { speak(n); }""",
    )
    order = ["first", "second", "first", "third", "fourth", "third"]
    for n, name in enumerate(order):
        module[name]((1,), (1,), (n,))
    job.synchronize()
    lines = list(client.tail(job.id))
    assert [(x.kernel, x.line) for x in lines] == list(zip(order, [1, 1, 1, 2, 2, 3], strict=True))
    assert len({line.launch for line in lines}) == 6


@pytest.mark.parametrize("ring_bytes", [64 << 10, 32 << 20])
def test_long_strings_split_a_frame_and_are_cut_visibly(attach, client, ring_bytes, capsys):
    job = attach(ring_bytes=ring_bytes)
    letters = job.xp.asarray(np.frombuffer(b"x" * 5000 + b"\0", np.uint8))
    source = 'extern "C" __global__ void k(char* s) { printf("%s %d\\n", s + ID * 100, ID); }'
    build(job, source)["k"]((1,), (40,), (letters,))
    job.synchronize()
    lengths = [5000 - 100 * t for t in range(40)]
    wanted = [f"{'x' * min(n, 4096)}{'[cut]' * (n > 4096)} {t}" for t, n in enumerate(lengths)]
    assert [line.text for line in client.tail(job.id, sort=True)] == wanted
    assert capsys.readouterr().err.count("text is cut") == 1


def test_strings_never_push_out_later_arguments(attach, client):
    job = attach(ring_bytes=64 << 10)
    letters = job.xp.asarray(np.frombuffer(b"x" * 4000 + b"\0", np.uint8))
    source = 'extern "C" __global__ void k(char* s) { printf("%s %s %s %s %s %d\\n", s, s, s, s, s, 9); }'
    build(job, source)["k"]((1,), (1,), (letters,))
    job.synchronize()
    [line] = client.tail(job.id)
    assert line.text.startswith("x" * 4000 + " ") and line.text.endswith("[cut] 9")


def test_bad_formats_are_shown_and_explained(job, client, capsys):
    printed = run(
        job,
        client,
        r"""const char* null = (const char*)(size_t)zero;
        printf(null, 1);
        printf("[%s] %d\n", null, 5);
        printf("%y %d 100%\n", 6);
        printf("\xff\xfe %s\n", "\xc3");
        printf("last\n");""",
    )
    assert printed == b"(null format)\n[(null)] 5\n%y 6 100%\n\xff\xfe \xc3\nlast\n"
    remarks = capsys.readouterr().err.splitlines()
    assert sorted(remarks) == [
        "hostcall: printf in k at test.cu:2: the format is a null pointer",
        "hostcall: printf in k at test.cu:3: a %s argument is a null pointer",
        "hostcall: printf in k at test.cu:4: the format has a conversion that C does not know, "
        "which is printed as it stands",
    ]
    assert list(client.tail(job.id))[3].text == r"\xff\xfe \xc3"


def test_a_stray_percent_sign_with_no_arguments(job, client, capsys):
    printed = run(job, client, r"""printf("100% done, 5%% left\n"); printf("100% sure\n");""")
    assert printed == b"100% done, 5% left\n100% sure\n"
    assert "the call has no arguments" in capsys.readouterr().err


def test_a_line_with_no_newline_keeps_its_place(job, client):
    run(job, client, 'printf("first");')
    run(job, client, r'printf("second\n");')
    assert [line.text for line in client.tail(job.id)] == ["first", "second"]
    assert output(client, job, n=2) == b"firstsecond\n"


def test_a_format_that_the_kernel_changes_is_read_at_each_call(job, client):
    source = r"""__device__ char format[] = "%d\n";
    extern "C" __global__ void k() { printf(format, 255); format[1] ^= 'd' ^ 'x'; }"""
    for _ in range(2):
        build(job, source)["k"]((1,), (1,))
    job.synchronize()
    assert output(client, job) == b"255\nff\n"


def test_a_follower_gets_a_line_while_the_kernel_spins(job):
    source = r"""extern "C" __global__ void spin(int* flags) {
      printf("still here\n"); printf("no newline"); await(flags, 1); flags[1] = flags[0];
    }"""
    if job.backend == "cuda":
        import cupyx

        flags = cupyx.zeros_pinned(2, np.int32)
    else:
        flags = np.zeros(2, np.int32)
    with Client() as follower:
        lines = follower.tail(job.id, follow=True)
        build(job, source)["spin"]((1,), (1,), (flags.ctypes.data,))
        assert [next(lines).text, next(lines).text] == ["still here", "no newline"]
        flags[0] = 1
        job.close()
        assert flags[1] == 1, "the kernel gave up before the lines arrived"
        assert not [item for item in lines if isinstance(item, Line)]


def test_echo_reaches_a_replaced_stdout_before_synchronize_returns(attach):
    job = attach(echo=True)
    for start in (0, 5000):
        with contextlib.redirect_stdout(io.StringIO()) as stream:
            print_numbers(job, 5000, start)
            job.synchronize()
            echoed = stream.getvalue()
        assert sorted(map(int, echoed.splitlines())) == list(range(start, start + 5000))


def test_echo_escapes_control_codes_and_joins_split_characters(attach, client):
    job = attach(echo=True)
    with contextlib.redirect_stdout(io.StringIO()) as stream:
        run(job, client, r'printf("\x1b[2J\xff\t\xc3");')
        run(job, client, r'printf("\xa9\xc2\x9b\n");')
    assert stream.getvalue() == "\\x1b[2J\\xff\té\\x9b\n"


def test_one_thread_goes_round_a_small_ring(backend, attach, client):
    """Its frames of three sizes come to wrap around at every place, and to wait for room."""
    job = attach(ring_bytes=64 << 10, echo=False)
    source = r"""__global__ void k(int count) {
      for (int i = 0; i < count; i++) {
        printf("next\n");
        printf("%d %.1f\n", i, i * 0.5);
        printf("%d %lld %d %d %lld\n", i, i * 3ll, -i, 7, 1ll << 40);
      }
    }"""
    build(job, source)["k"]((1,), (1,), (8000,))
    job.close()
    wanted = (f"next\n{i} {i / 2}\n{i} {3 * i} {-i} 7 {2**40}\n" for i in range(8000))
    assert b"".join(client.raw(job.id)).decode() == "".join(wanted)
