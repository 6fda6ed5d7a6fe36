/* The virtual clock, on which a job's times follow from its script, however busy the machine is. A test turns it on by
 * preloading tests/fixtures/virtual_clock.c. Without that no thread has a virtual time, and the clocks are the real ones.
 *
 * Each of the job's threads has a time of its own, and so has each stream, which is a thread too:
 *   - `sleep:N` moves its host thread on by N ms, and `busy:N` its stream. A launch takes no time.
 *   - A kernel starts at the later of its launch and its stream's time.
 *   - NCCL's kernel ends VIRTUAL_TRANSFER_NS after the last of its peers has started.
 *   - A synchronisation brings the host thread forward to the time of what it has waited for.
 *
 * For example, `busy:2 1/sleep:5 allreduce sync` gives these times, in ms:
 *
 *              busy     all-reduce is launched    it runs     sync returns
 *     rank 0   0 to 2   0                         2 to 5.1    5.1
 *     rank 1   0 to 2   5                         5 to 5.1    5.1
 *
 * Sleeps and kernels still take their real time too, so that the library's threads meet the job as they usually do.
 * But no real delay shows in the times, not even one that the library causes. A race in the script does show: use each
 * communicator on one stream, and let threads that share a context `meet` before and after a `sync`. */
#ifndef VIRTUAL_CLOCK_H
#define VIRTUAL_CLOCK_H

#include <stdint.h>
#include <unistd.h>

enum { VIRTUAL_TRANSFER_NS = 100000 };

/* The fixture defines these. The first gives the place of the calling thread's time, in nanoseconds since 1970. */
uint64_t *standin_virtual_time(void) __attribute__((weak));
/* This one waits until the library's background thread has begun and finished one more round of its work. */
void standin_yield(void) __attribute__((weak));

/* The result is 0 for a thread that has no virtual time. The library's own threads never have one. */
static inline uint64_t thread_time(void) { return standin_virtual_time ? *standin_virtual_time() : 0; }

/* A new thread of the stand-ins calls this first. */
static inline void start_thread_at(uint64_t time) {
    if (standin_virtual_time) *standin_virtual_time() = time;
}

/* The calling thread has waited for something that happened at `time`. */
static inline void advance_to(uint64_t time) {
    if (thread_time() && thread_time() < time) *standin_virtual_time() = time;
}

/* This takes exactly so long on the virtual clock, and at least so long on the real one. */
static inline int spend(useconds_t microseconds) {
    advance_to(thread_time() + 1000ull * microseconds);
    return usleep(microseconds);
}

#endif
