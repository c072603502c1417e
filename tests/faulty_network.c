/* Preloaded, it does to gloo's large messages what FAULT names: crash, hang or corrupt. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

ssize_t recv(int socket, void *data, size_t size, int flags) {
  ssize_t (*real)(int, void *, size_t, int) = dlsym(RTLD_NEXT, "recv");
  ssize_t received = real(socket, data, size, flags);
  const char *fault = getenv("FAULT");
  if (!fault || received < 20000) return received;
  if (!strcmp(fault, "crash")) abort();
  if (!strcmp(fault, "corrupt")) memset((char *)data + received / 2, 0x41, 8);
  if (!strcmp(fault, "hang")) {
    /* As a library may: deaf to SIGTERM, and with a helper in a session of its own. */
    signal(SIGTERM, SIG_IGN);
    if (!fork() && setsid()) execlp("sleep", "sleep", "6031", NULL);
    for (;;) pause();
  }
  return received;
}
