// The C++ program that watching.py times. turns.py describes what it reads and answers.
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>

__global__ void spin(int* launches, long long cycles) {
  for (long long start = clock64(); clock64() - start < cycles;) continue;
  if (threadIdx.x == 0) ++*launches;
}

double seconds_for_each(int* launches, long long cycles, int count) {
  if (cudaMemset(launches, 0, sizeof(int)) || cudaDeviceSynchronize()) exit(1);
  auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < count; i++) spin<<<1, 32>>>(launches, cycles);
  if (cudaDeviceSynchronize()) exit(1);
  std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  int done;
  if (cudaMemcpy(&done, launches, sizeof done, cudaMemcpyDeviceToHost) || done != count) exit(1);
  return taken.count() / count;
}

int main() {
  int *launches, kilohertz;
  if (cudaMalloc(&launches, sizeof(int)) ||
      cudaDeviceGetAttribute(&kilohertz, cudaDevAttrClockRate, 0))
    return 1;
  long long cycles = kilohertz / 400;  // 2.5 us. Starting and ending take the rest of the 4 us.
  seconds_for_each(launches, cycles, 2);
  char request[16], argument[16];
  while (scanf("%15s %15s", request, argument) == 2) {
    bool is_timed = !strcmp(request, "time");
    printf("answer %.12g\n",
           is_timed ? seconds_for_each(launches, cycles, atoi(argument)) : getpid());
    fflush(stdout);
  }
  return cudaFree(launches);
}
