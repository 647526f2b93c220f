// What ./build compiles. The fake driver runs scripts in place of these bodies.
#include <assert.h>
#include <stdio.h>

extern "C" __global__ void first(const char* text) {
  printf("%s\n", text);
  assert(*text);
}

namespace shop {
template <class T>
__global__ void second(T** block) {
  free(*block);
  *block = (T*)malloc(sizeof(T));
  printf("%p\n", *block);
}
template __global__ void second(int**);
}  // namespace shop
