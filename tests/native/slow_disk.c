// Preloaded into a daemon, it makes syncs and deletions wait: for as many milliseconds as the file
// $SLOW_DISK/sync or $SLOW_DISK/unlink holds, or until that file is gone.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void delay(const char* kind) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("SLOW_DISK"), kind);
  FILE* file = fopen(path, "r");
  if (!file) return;
  int left;
  if (fscanf(file, "%d", &left) != 1) left = 0;
  fclose(file);
  for (; left > 0 && !access(path, F_OK); left -= 10) usleep(10000);
}

#define DELAYED(kind, name, parameters, ...)                          \
  int name parameters {                                               \
    delay(kind);                                                      \
    return ((int(*) parameters)dlsym(RTLD_NEXT, #name))(__VA_ARGS__); \
  }

DELAYED("sync", fsync, (int file), file)
DELAYED("sync", fdatasync, (int file), file)
DELAYED("unlink", remove, (const char* path), path)
DELAYED("unlink", unlinkat, (int directory, const char* path, int flags), directory, path, flags)
