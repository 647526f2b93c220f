"""The device runtime under compute-sanitizer."""

import shutil
import sys

import pytest

JOB = r"""
source = '''__device__ __noinline__ void say(const char* s) { printf("%s %d\\n", s + ID % 7, ID); }
__global__ void other() { say("1234567"); }
__global__ void k(size_t too_many) {
  printf("%d %f %lld\\n", ID, ID * .5, 1ll << 40);
  char* text = new char[13];
  for (int i = 0; i < 13; i++) text[i] = 'a' + i;
  printf("%.*s\\n", 13, text);  // it has no terminator
  delete[] text;
  if (ID % 3) say("a string");
  void* volatile none = malloc(too_many);
  free(none);
  if (ID % 500 == 0) {
    size_t size = 100000 + ID * 100;
    char* volatile large = (char*)malloc(size);
    large[size - 1] = 1;
    free(large);
  }
}'''
# The tool takes memory that is mapped while a kernel runs to be out of bounds.
reserve = 64 << 20 if sys.argv[1] == "device" else 0
with hostcall.attach(heap_reserve=reserve, echo=False, ring_bytes=64 << 10, patience=20.0, heap=sys.argv[1]) as job:
    build(job, source)["k"]((12,), (250,), (1 << 60,))
print("job", job.id)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("heap", ["device", "cuda"])
def test_memcheck_finds_nothing(processes, client, heap):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not installed")
    command = ["compute-sanitizer", "--tool=memcheck", "--report-api-errors=no"]
    process = processes.spawn([*command, sys.executable, "-P", "-c", processes.PRELUDE + JOB, heap])
    out, err = process.communicate()
    assert "ERROR SUMMARY: 0 errors" in out, out[-3000:] + err
    job = out.partition("job ")[2].split()[0]
    assert client.ps(job)[0].lines == 8000
    assert [(row.mallocs, row.frees) for row in client.allocs(job)] == [(3006, 3006)]
