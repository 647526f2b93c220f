import numpy
from numba import cuda

numpy.row_stack = numpy.vstack  # numba-cuda 0.30 needs it, and numpy 2.5 has dropped it

HELPER = r"""extern "C" __device__ int shout(int* result, int n) {
  *result = printf("helper %d\n", n);
  return 0;
}"""
shout = cuda.declare_device("shout", "int32(int32)", link=cuda.CUSource(HELPER))

PTX = """.version 8.0
.target sm_75
.address_size 64
.extern .func (.param .b32 r) vprintf(.param .b64 a, .param .b64 b);
.global .align 1 .b8 $str[10] = {102, 114, 111, 109, 32, 80, 84, 88, 10, 0};
.visible .func (.param .b32 status) whisper(.param .b64 result) {
  .reg .b64 %text;
  cvta.global.u64 %text, $str;
  {
  .param .b64 a; .param .b64 b; .param .b32 r;
  st.param.b64 [a], %text;
  st.param.b64 [b], 0;
  call.uni (r), vprintf, (a, b);
  }
  st.param.b32 [status], 0;
  ret;
}"""
whisper = cuda.declare_device("whisper", "void()", link=cuda.PTXSource(PTX.encode()))


@cuda.jit(cache=True)
def show(x):
    print("value", cuda.threadIdx.x, x[cuda.threadIdx.x])


@cuda.jit(debug=True, opt=False)
def debugged(n):
    print("debugged", n)


@cuda.jit
def linked(n):
    shout(n)


@cuda.jit("void(int64)", lto=False)
def unoptimized(n):
    shout(n)


@cuda.jit
def with_ptx(n):
    whisper()


@cuda.jit
def silent(x):
    x[0] = 9


values = cuda.to_device(numpy.array([0.5, 1.5]))
for kernel, argument in (
    (show, values),
    (debugged, 3),
    (linked, 4),
    (unoptimized, 5),
    (with_ptx, 6),
    (silent, values),
):
    kernel[1, 2](argument)
    cuda.synchronize()
    print("after", kernel.__name__, flush=True)
print(values.copy_to_host())
