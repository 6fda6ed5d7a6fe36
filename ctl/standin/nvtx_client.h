/* NVTX as a job's library holds it: a table of function pointers, which the library that NVTX_INJECTION64_PATH names may
 * fill at the first call. Only pushing and popping a plain label are imitated. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>

enum { NVTX_CALLBACKS = 1, NVTX_CORE = 1, NVTX_PUSH = 9, NVTX_POP = 11, NVTX_CORE_SIZE = 16, NVTX_NO_TRACKING = -2 };

static void *nvtx_functions[NVTX_CORE_SIZE];

static int nvtx_module(int module, void ****table, unsigned *size) {
    static void **slots[NVTX_CORE_SIZE];
    for (int at = 1; at < NVTX_CORE_SIZE; at++) slots[at] = &nvtx_functions[at];
    *table = slots;
    *size = NVTX_CORE_SIZE;
    return module == NVTX_CORE;
}

static const void *nvtx_export_table(uint32_t id) {
    static const struct { size_t size; void *module; } callbacks = {sizeof callbacks, nvtx_module};
    return id == NVTX_CALLBACKS ? &callbacks : NULL;
}

static void nvtx_initialize(void) {
    const char *path = getenv("NVTX_INJECTION64_PATH");
    void *library = path && *path ? dlopen(path, RTLD_LAZY) : NULL;
    int (*initialize)(const void *(*)(uint32_t)) = library ? dlsym(library, "InitializeInjectionNvtx2") : NULL;
    if (initialize) initialize(nvtx_export_table);
}

/* Calls NVTX_PUSH with the label, or NVTX_POP. */
static int nvtx_call(int function, const char *label) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, nvtx_initialize);
    int (*filled)(const char *) = nvtx_functions[function];
    return filled ? filled(label) : NVTX_NO_TRACKING;
}
