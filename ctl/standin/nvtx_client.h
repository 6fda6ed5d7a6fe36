/* NVTX as a job's library holds it: a table of function pointers, which the library that NVTX_INJECTION64_PATH names may
 * fill at the first call. Only pushing and popping a plain label are imitated. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>

enum { NVTX_CALLBACKS = 1, NVTX_VERSION_INFO = 3 };
enum { NVTX_CORE = 1, NVTX_MODULES = 7, NVTX_SLOTS = 16 };
enum { NVTX_PUSH = 9, NVTX_POP = 11, NVTX_NO_TRACKING = -2 };

static void *nvtx_functions[NVTX_MODULES][NVTX_SLOTS];

static int nvtx_module(int module, void ****table, unsigned *size) {
    static void **slots[NVTX_MODULES][NVTX_SLOTS];
    if (module < 1 || module >= NVTX_MODULES) return 0;
    for (int at = 1; at < NVTX_SLOTS; at++) slots[module][at] = &nvtx_functions[module][at];
    *table = slots[module];
    *size = NVTX_SLOTS;
    return 1;
}

static void nvtx_set_injection_version(uint32_t version) { (void)version; }

static const void *nvtx_export_table(uint32_t id) {
    static const struct { size_t size; void *module; } callbacks = {sizeof callbacks, nvtx_module};
    static const struct { size_t size; uint32_t version[2]; void *set; } info = {sizeof info, {3, 0}, nvtx_set_injection_version};
    return id == NVTX_CALLBACKS ? (const void *)&callbacks : id == NVTX_VERSION_INFO ? &info : NULL;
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
    int (*filled)(const char *) = nvtx_functions[NVTX_CORE][function];
    return filled ? filled(label) : NVTX_NO_TRACKING;
}
