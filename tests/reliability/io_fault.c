// Preloaded into a job, this makes one of a rank's file operations fail or hang. It works below
// Python, so it also reaches what safetensors and NumPy do.
//
// FAULT is "RANK KIND SKIP TEXT": after SKIP operations of that kind on paths that contain TEXT,
// the next one fails. KIND is read, write, or stall for any operation. The file named by FAULT_NOTE
// then holds that operation and its path.
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static char kind[8], text[256];
static int skip = -1;

__attribute__((constructor)) static void arm(void) {
  const char *fault = getenv("FAULT"), *own = getenv("PADDLE_TRAINER_ID");
  int rank, count;
  if (fault && sscanf(fault, "%d %7s %d %255s", &rank, kind, &count, text) == 4 &&
      (own ? atoi(own) : getenv("FAULT_NEEDS_A_RANK") ? -1 : 0) == rank)
    skip = count;
}

static int fails(const char *call, int writes, const char *path) {
  if (skip < 0 || (kind[0] != 's' && (kind[0] == 'w') != writes)) return 0;
  char cwd[4096], whole[8200];
  snprintf(whole, sizeof whole, "%s/%s", path[0] != '/' && getcwd(cwd, sizeof cwd) ? cwd : "", path);
  if (!strstr(whole, text) || __atomic_fetch_sub(&skip, 1, __ATOMIC_SEQ_CST) != 0) return 0;
  FILE *note = fopen(getenv("FAULT_NOTE"), "w");
  fprintf(note, "%s %s", call, path);
  fclose(note);
  while (kind[0] == 's') pause();
  errno = writes ? ENOSPC : ESTALE;
  return 1;
}

static int fails_on(const char *call, int writes, int descriptor) {
  char link[32], path[4096] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  return skip >= 0 && descriptor > 2 && readlink(link, path, sizeof path - 1) > 0 &&
         path[0] == '/' && fails(call, writes, path);
}

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

int open64(const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  int mode = va_arg(rest, int);
  va_end(rest);
  return fails("open", (flags & O_ACCMODE) != O_RDONLY, path) ? -1 : REAL(open64)(path, flags, mode);
}

DIR *opendir(const char *path) { return fails("opendir", 0, path) ? NULL : REAL(opendir)(path); }

ssize_t read(int file, void *data, size_t size) {
  return fails_on("read", 0, file) ? -1 : REAL(read)(file, data, size);
}

ssize_t pread64(int file, void *data, size_t size, off64_t offset) {
  return fails_on("pread", 0, file) ? -1 : REAL(pread64)(file, data, size, offset);
}

ssize_t write(int file, const void *data, size_t size) {
  return fails_on("write", 1, file) ? -1 : REAL(write)(file, data, size);
}

int fsync(int file) { return fails_on("fsync", 1, file) ? -1 : REAL(fsync)(file); }

int rename(const char *from, const char *to) {
  return fails("rename", 1, to) ? -1 : REAL(rename)(from, to);
}

int mkdir(const char *path, mode_t mode) {
  return fails("mkdir", 1, path) ? -1 : REAL(mkdir)(path, mode);
}
