// Three threads capture graphs at once, in the global mode, while a fourth launches. In that mode a
// query or a wait from any thread would spoil the captures.
#include <pthread.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#define CHECK(call)               \
  if (cudaError_t error = (call)) \
  printf("line %d: %s\n", __LINE__, cudaGetErrorName(error)), exit(1)

constexpr int threads = 4, rounds = 10, launches = 20;
__device__ int counts[threads];
pthread_barrier_t together;

__global__ void count(int thread) {
  for (long long start = clock64(); clock64() - start < 500'000;) continue;
  counts[thread]++;
}

void work(int thread) {
  bool captures = thread > 0;
  cudaStream_t stream;
  CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  for (int round = 0; round < rounds; round++) {
    cudaGraph_t graph;
    cudaGraphExec_t runnable;
    pthread_barrier_wait(&together);
    if (captures) CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    for (int launch = 0; launch < launches; launch++) {
      count<<<1, 1, 0, stream>>>(thread);
      CHECK(cudaGetLastError());
      usleep(200);
    }
    if (captures) CHECK(cudaStreamEndCapture(stream, &graph));
    pthread_barrier_wait(&together);
    if (captures) {
      CHECK(cudaGraphInstantiateWithFlags(&runnable, graph, 0));
      CHECK(cudaGraphLaunch(runnable, stream));  // it is still running as the next round begins
    }
  }
  pthread_barrier_wait(&together);
  CHECK(cudaStreamSynchronize(stream));
}

int main() {
  pthread_barrier_init(&together, nullptr, threads);
  int done[threads] = {};
  CHECK(cudaMemcpyToSymbol(counts, done, sizeof done));
  CHECK(cudaDeviceSynchronize());
  std::vector<std::thread> started;
  for (int thread = 0; thread < threads; thread++) started.emplace_back(work, thread);
  for (std::thread& each : started) each.join();
  CHECK(cudaMemcpyFromSymbol(done, counts, sizeof done));
  for (int each : done)
    if (each != rounds * launches) return printf("%d launches have run\n", each), 1;
  puts("done");
}
