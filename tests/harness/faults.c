/* Preloaded into the command, this makes one of the system calls that write go wrong.
 *   FAULT_LOG     A file that gets the name of each such call.
 *   FAULT_AT      Which call, counted from 0.
 *   FAULT_SIGNAL  Raised just before it. Without one, the call fails as on a full disk.
 *   FAULT_LACKS   What the file system lacks: "tmpfile" as NFS does, and "links" as FAT does.
 *   FAULT_MEMORY  If set, the machine seems to have 4 MB of memory. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int Fails(const char* call) {
  static int calls = 0;
  const char* log = getenv("FAULT_LOG");
  if (log != NULL) {
    FILE* file = fopen(log, "a");
    fprintf(file, "%s\n", call);
    fclose(file);
  }
  const char* at = getenv("FAULT_AT");
  if (at == NULL || atoi(at) != calls++) return 0;
  const char* number = getenv("FAULT_SIGNAL");
  if (number != NULL) return raise(atoi(number));
  errno = ENOSPC;
  return 1;
}

static int Lacks(const char* feature) {
  const char* lacked = getenv("FAULT_LACKS");
  if (lacked == NULL || strstr(lacked, feature) == NULL) return 0;
  errno = EOPNOTSUPP;
  return 1;
}

int open(const char* path, int flags, ...) {
  if ((flags & O_ACCMODE) == O_RDONLY) return REAL(open)(path, flags);
  const int is_nameless = (flags & O_TMPFILE) == O_TMPFILE;
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = is_nameless || (flags & O_CREAT) != 0 ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  if (is_nameless && Lacks("tmpfile")) return -1;
  return Fails("open") ? -1 : REAL(open)(path, flags, mode);
}

ssize_t write(int file, const void* bytes, size_t size) {
  return file > STDERR_FILENO && Fails("write") ? -1 : REAL(write)(file, bytes, size);
}

int fsync(int file) {
  struct stat status;
  fstat(file, &status);
  /* Nothing here outlives a power cut, so the disk is not waited for. */
  return Fails(S_ISDIR(status.st_mode) ? "sync-folder" : "sync") ? -1 : 0;
}

int fchmod(int file, mode_t mode) { return Fails("chmod") ? -1 : REAL(fchmod)(file, mode); }

int linkat(int from_folder, const char* from, int to_folder, const char* to, int flags) {
  if (Lacks("links") || Fails("link")) return -1;
  return REAL(linkat)(from_folder, from, to_folder, to, flags);
}

int rename(const char* from, const char* to) {
  return Fails("rename") ? -1 : REAL(rename)(from, to);
}

long sysconf(int name) {
  return name == _SC_PHYS_PAGES && getenv("FAULT_MEMORY") != NULL ? 1024 : REAL(sysconf)(name);
}
