/* Runs loops from several callers at once, and then in a forked child. A fault ends the program with its cause. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "parallel.h"

enum { THREADS = 3, TASKS = 40, CALLERS = 3, LOOPS = 200, PATIENCE_S = 300 };

static void require(int condition, const char *fault) {
    if (!condition) fputs(fault, stderr), exit(1);
}

typedef struct {
    int threads, runs[TASKS];
    atomic_int is_busy[THREADS];
} Tally;

static void count_run(void *argument, int64_t index, int thread) {
    Tally *tally = argument;
    require(thread < tally->threads && !tally->is_busy[thread]++, "two tasks share a thread's number");
    sched_yield();
    tally->runs[index]++, tally->is_busy[thread]--;
}

static void *run_loops(void *unused) {
    for (int loop = 0; loop < LOOPS; loop++) {
        Tally tally = {1 + loop % THREADS};
        parallel_for(tally.threads, loop % TASKS, count_run, &tally);
        for (int i = 0; i < TASKS; i++) require(tally.runs[i] == (i < loop % TASKS), "a task did not run once");
    }
    return NULL;
}

/* Ends only if all the threads run at once. */
static void meet(void *argument, int64_t index, int thread) {
    atomic_int *arrived = argument;
    for (++*arrived; *arrived < THREADS;) usleep(100);
}

int main(void) {
    alarm(PATIENCE_S);
    pthread_t callers[CALLERS];
    for (int i = 0; i < CALLERS; i++) pthread_create(&callers[i], NULL, run_loops, NULL);
    for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
    const pid_t child = fork();
    alarm(PATIENCE_S);
    parallel_for(THREADS, THREADS, meet, &(atomic_int){0});
    int status = 0;
    if (child) waitpid(child, &status, 0);
    require(!status, "the child has no workers");
}
