/* A parallel loop. With OpenMP it runs on torch's own threads; without, as on Apple's compiler, on a small pool. */
#ifndef HQC_PARALLEL_H
#define HQC_PARALLEL_H

#include <stdatomic.h>
#include <stdint.h>

/* No two calls that run at once have the same `thread`, so it can pick their scratch memory. */
typedef void Task(void *argument, int64_t index, int thread);

typedef struct {
    Task *task;
    void *argument;
    int64_t count;
    _Atomic int64_t next;
} Loop;

static inline void take_tasks(Loop *loop, int thread) {
    for (int64_t index; (index = atomic_fetch_add_explicit(&loop->next, 1, memory_order_relaxed)) < loop->count;)
        loop->task(loop->argument, index, thread);
}

#ifdef _OPENMP
#include <omp.h>

#define THREADING "OpenMP"

static inline void share_loop(Loop *loop, int threads) {
#pragma omp parallel num_threads(threads)
    take_tasks(loop, omp_get_thread_num());
}

#else
#include <pthread.h>
#include <sched.h>

#define THREADING "pthreads"

/* The caller works too, and waits only for the workers that woke in time to join it. */
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t has_seats;
    Loop *loop; /* NULL while the pool is free. */
    int workers;
    atomic_int seats, seated;
} Pool;

static Pool pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

/* A forked child has none of the workers. */
static void empty_pool(void) { pool = (Pool){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}; }
__attribute__((constructor)) static void empty_pool_at_forks(void) { (void)pthread_atfork(NULL, NULL, empty_pool); }

static void *work_in_pool(void *unused) {
    enum { YIELDS = 1000 }; /* A model's next loop comes sooner than a sleeping thread wakes. */
    for (;;) {
        for (int i = 0; i < YIELDS && !pool.seats; i++) sched_yield();
        pthread_mutex_lock(&pool.lock);
        while (!pool.seats) pthread_cond_wait(&pool.has_seats, &pool.lock);
        Loop *loop = pool.loop;
        const int thread = pool.seats--;
        pool.seated++;
        pthread_mutex_unlock(&pool.lock);
        take_tasks(loop, thread);
        pool.seated--;
    }
    return NULL;
}

static inline void share_loop(Loop *loop, int threads) {
    pthread_mutex_lock(&pool.lock);
    if (pool.loop) { /* Another caller has the workers. */
        pthread_mutex_unlock(&pool.lock);
        return take_tasks(loop, 0);
    }
    for (pthread_t worker; pool.workers < threads - 1 && !pthread_create(&worker, NULL, work_in_pool, NULL);)
        pthread_detach(worker), pool.workers++;
    pool.loop = loop, pool.seats = threads - 1;
    pthread_cond_broadcast(&pool.has_seats);
    pthread_mutex_unlock(&pool.lock);
    take_tasks(loop, 0);
    pthread_mutex_lock(&pool.lock);
    pool.seats = 0;
    pthread_mutex_unlock(&pool.lock);
    while (pool.seated) sched_yield();
    pthread_mutex_lock(&pool.lock);
    pool.loop = NULL;
    pthread_mutex_unlock(&pool.lock);
}
#endif

/* Calls `task` once with each index below `count`, and with a `thread` below `threads`. Each thread takes the next
 * index when it is free, so a task should last a microsecond or more. */
static inline void parallel_for(int threads, int64_t count, Task *task, void *argument) {
    Loop loop = {task, argument, count};
    if (threads > 1 && count > 1) share_loop(&loop, threads);
    else take_tasks(&loop, 0);
}

/* Threads share no cache line of their scratch memory. Windows has no `aligned_alloc`: ask `malloc` for a line more. */
enum { CACHE_LINE = 64 };
static inline void *first_line_of(void *memory) { return (char *)memory + (-(uintptr_t)memory & (CACHE_LINE - 1)); }

#endif
