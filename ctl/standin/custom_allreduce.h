/* An all-reduce that is not NCCL's. Its kernel spins until its peers have begun theirs, and has the name and the
 * arguments of vLLM's. */
#ifndef CUSTOM_ALLREDUCE_H
#define CUSTOM_ALLREDUCE_H

#include "standin.h"
#include "virtual_clock.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* All ranks share this: how many kernels each has begun, and the virtual times at which its latest two began. */
struct signals {
    _Atomic long begun[MAX_RANKS];
    _Atomic uint64_t begun_at[MAX_RANKS][2];
};

struct peers {
    struct signals *signals;
    int rank, size;
};

static void wait_for_peers(void *parameter) {
    struct peers *peers = parameter;
    struct signals *signals = peers->signals;
    long turn = signals->begun[peers->rank];
    signals->begun_at[peers->rank][turn % 2] = thread_time();
    signals->begun[peers->rank]++;
    int first = peers->rank - peers->rank % peers->size;
    for (int peer = first; peer < first + peers->size; peer++) {
        while (signals->begun[peer] <= turn) usleep(100);
        advance_to(signals->begun_at[peer][turn % 2]);
    }
    advance_to(thread_time() + VIRTUAL_TRANSFER_NS);
}

/* Reduces `count` floats among the `size` neighbours of `rank`. A `name` that is not null replaces vLLM's. */
static int custom_allreduce(struct signals *signals, const char *name, int rank, int size, int count, CUstream stream) {
    static const size_t sizes[] = {8, 64, 8, 8, 4, 4, 0};
    char mangled[128], unused[64] = "";
    snprintf(mangled, sizeof mangled,
             "_ZN4vllm26cross_device_reduce_1stageIfLi%dEEEvPNS_8RankDataENS_11RankSignalsEPNS_6SignalEPT_ii", size);
    /* Neither of these is freed, since a graph may run the kernel again. */
    struct kernel *kernel = malloc(sizeof *kernel);
    struct peers *peers = malloc(sizeof *peers);
    *kernel = (struct kernel){name ?: strdup(mangled), wait_for_peers, 0};
    *peers = (struct peers){signals, rank, size};
    int member = rank % size, units_of_16_bytes = count / 4;
    standin_describe_arguments(kernel, sizes);
    void *arguments[] = {peers, unused, unused, unused, &member, &units_of_16_bytes};
    return cuLaunchKernel(kernel, 1, 2, 3, 4, 5, 6, 7, stream, arguments, NULL);
}

#endif
