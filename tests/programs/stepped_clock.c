/* Preloaded, it sets one program's wall clock back by an hour for as long as the file in STEP_FILE is there. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = syscall(SYS_clock_gettime, clock, time);
    if (clock == CLOCK_REALTIME && access(getenv("STEP_FILE"), F_OK) == 0) time->tv_sec -= 3600;
    return result;
}
