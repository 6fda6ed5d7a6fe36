/* Somebody else's profiler plugin for NCCL, in version 4. It says when it is started, and asks for no events. */
#include <stdio.h>

static int init(void) { return puts("the other plugin runs"), fflush(stdout); }
static int ignore(void) { return 0; }

const struct { const char *name; int (*functions[5])(void); } ncclProfiler_v4 = {"other", {init, ignore, ignore, ignore, ignore}};
