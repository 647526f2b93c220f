"""On the CPU, a call has an entry for the kernels that may make it, and not for every kernel."""

import pytest

from hostcall.instrument import assembly


def repeated(count, text):
    return "".join(text.replace("#", str(number)) + "\n" for number in range(count))


def printed(job, client, module, kernels, *arguments):
    for kernel in kernels:
        module[kernel]((1,), (1,), arguments)
    job.synchronize()
    return [(line.kernel, line.text.strip()) for line in client.tail(job.id)]


def test_300_kernels_with_two_calls_each(job, client):
    module = job.compile(
        repeated(300, '__global__ void k#() { printf("a#\\n");\nprintf("b#\\n"); }')
    )
    assert len(module._code.sites) == 600
    assert printed(job, client, module, [f"k{n}" for n in range(300)]) == [
        (f"k{n}", f"{letter}{n}") for n in range(300) for letter in "ab"
    ]


def test_helpers_that_some_kernels_share(job, client):
    helper = """__attribute__((noinline)) void say#(int n);
    __attribute__((noinline)) void again#(int n) { if (n) say#(n - 1); }
    void say#(int n) { if (!n) printf("#\\n"); again#(n); }
    __global__ void a#(int n) { say#(n); } __global__ void b#(int n) { again#(n); }"""
    module = job.compile(repeated(200, helper))
    assert len(module._code.sites) == 400
    kernels = [f"{letter}{n}" for n in range(0, 200, 7) for letter in "ab"]
    assert printed(job, client, module, kernels, 2) == [(name, name[1:]) for name in kernels]


POINTERS = """
struct Base { virtual void say() = 0; };
struct Left : Base { void say() override { printf("left\\n"); } };
struct Other { virtual void other() {} };
struct Right : Other, Base { void say() override { printf("right\\n"); } };
void plain() { printf("plain\\n"); }
Base* objects[2];
void (*function)();
__global__ void make() { objects[0] = new Left; objects[1] = new Right; function = plain; }
__global__ void use() { objects[0]->say(); objects[1]->say(); }
__global__ void call() { function(); }
"""


def test_calls_through_pointers_that_another_kernel_made(job, client):
    module = job.compile(POINTERS + repeated(300, '__global__ void k#() { printf("#"); }'))
    assert len(module._code.sites) < 320
    assert printed(job, client, module, ["make", "use", "call"]) == [
        ("use", "left"),
        ("use", "right"),
        ("call", "plain"),
    ]


@pytest.fixture
def few_sites(monkeypatch):
    """A lower limit, which a small source reaches."""
    monkeypatch.setattr(assembly, "MAX_SITES", 200)


def test_past_the_limit_a_kernel_is_named_for_the_objects_that_it_makes(job, client, few_sites):
    source = """struct Base { virtual void say() = 0; };
    Base* volatile last;
    __global__ void borrow() { last->say(); }
    """
    each = """struct C# : Base { void say() override { printf("#\\n"); } };
    __global__ void k#() { static C# object; last = new (&object) C#; last->say(); }"""
    module = job.compile(source + repeated(30, each))
    kernels = [f"k{n}" for n in range(30)]
    assert printed(job, client, module, [*kernels, "borrow"]) == [
        *((name, name[1:]) for name in kernels),
        (None, "29"),
    ]


def test_past_the_limit_the_most_shared_calls_lose_their_names(job, client, few_sites):
    common = repeated(10, 'printf("common\\n");')
    source = f"__attribute__((noinline)) void common() {{ {common} }}"
    module = job.compile(
        source + repeated(30, '__global__ void k#() { printf("#\\n"); common(); }')
    )
    own, *shared = printed(job, client, module, ["k7"])
    assert own == ("k7", "7")
    assert len(shared) == 10
    assert set(shared) == {("k7", "common"), (None, "common")}
