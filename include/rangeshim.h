/* rangeshim.h: optional control of librangeshim.so from inside a program.
 *
 * There is nothing to link with, except -ldl before glibc 2.34. Each call looks for the preloaded
 * library, and does nothing without it. C99 and C++; any thread may call.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef RANGESHIM_H
#define RANGESHIM_H

#include <dlfcn.h>
#include <string.h>

enum {
    RANGESHIM_OK = 0,
    RANGESHIM_ABSENT = 1, /* the library is not loaded */
    RANGESHIM_INVALID = 2 /* the selector could not be read; the one in force stays */
};

/* Not part of the interface. Stores a function's address, or returns 0 if there is none. */
static inline int rangeshim_find_(const char *name, void *function) {
    void *address = dlsym((void *)0 /* RTLD_DEFAULT, without _GNU_SOURCE */, name);
    if (!address) {
        (void)dlerror();
        return 0;
    }
    memcpy(function, &address, sizeof address);
    return 1;
}

/* Replaces this process's selectors, as in rangeshim_arm("op=allreduce,count=3"). Matches are
 * counted from this call. The ranks and the marker stay as the environment set them.
 * Arming again with one of the last 256 selections takes no memory. Each new one keeps about 1 KiB for good. */
static inline int rangeshim_arm(const char *selectors) {
    int (*arm)(const char *);
    return rangeshim_find_("rangeshim_v1_arm", &arm) ? arm(selectors) : (int)RANGESHIM_ABSENT;
}

/* Selects nothing from here on, and ends a span that is open. */
static inline int rangeshim_disarm(void) {
    int (*disarm)(void);
    return rangeshim_find_("rangeshim_v1_disarm", &disarm) ? disarm() : (int)RANGESHIM_ABSENT;
}

/* The library's version, such as "0.3.0", or NULL if it is not loaded. */
static inline const char *rangeshim_version(void) {
    const char *(*version)(void);
    return rangeshim_find_("rangeshim_v1_version", &version) ? version() : NULL;
}

#endif
