/* A stand-in for libcuda.so.1 that has one allocation in each process, and can checkpoint it.
 *
 * A process's GPU memory is the file `memory.GPU.PID` beside the library, which nvml.c lists. As in the real
 * driver, a thread of the process carries out the checkpoint calls, so they hang while it is stopped. Each of
 * those calls is noted in `calls`, and does what the number in `fault.NAME` or `fault.NAME.PID` says. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { SUCCESS, INVALID_VALUE, NOT_INITIALIZED = 3, ILLEGAL_STATE = 401, NOT_SUPPORTED = 801 };
enum { HANG = -1, CRASH = -2, STAY = -3, RUIN = -4 };
enum { RUNNING, LOCKED, CHECKPOINTED, FAILED };
enum { GET_STATE, LOCK, CHECKPOINT, RESTORE, UNLOCK };

typedef unsigned long long u64;
typedef struct { int call, fault; } request;
typedef struct { int code, state; } reply;

static int initialised, state, memory = -1;
static size_t size;
static char *saved, memory_path[4096];
static pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;

static char *beside_library(char path[4096], const char *form, ...) {
    Dl_info library;
    va_list values;
    dladdr(&state, &library);
    int length = sprintf(path, "%.*s/", (int)(strrchr(library.dli_fname, '/') - library.dli_fname), library.dli_fname);
    va_start(values, form);
    vsprintf(path + length, form, values);
    va_end(values);
    return path;
}

static int fault_of(const char *name, int pid) {
    char path[4096];
    int code = 0;
    FILE *file = fopen(beside_library(path, "fault.%s.%d", name, pid), "re") ?: fopen(beside_library(path, "fault.%s", name), "re");
    if (file) fscanf(file, "%d", &code), fclose(file);
    return code;
}

static int fault(const char *name, int pid) {
    int code;
    while ((code = fault_of(name, pid)) == HANG) usleep(10000);
    if (code == CRASH) _exit(1);
    return code;
}

static struct sockaddr_un address_of(int pid) {
    struct sockaddr_un address = {AF_UNIX};
    sprintf(address.sun_path + 1, "fake-cuda.%d", pid);
    return address;
}

/* The process that is checkpointed. */

static int carry_out(request asked) {
    static const int before[] = {[LOCK] = RUNNING, [CHECKPOINT] = LOCKED, [RESTORE] = CHECKPOINTED, [UNLOCK] = LOCKED};
    static const int after[] = {[LOCK] = LOCKED, [CHECKPOINT] = CHECKPOINTED, [RESTORE] = LOCKED, [UNLOCK] = RUNNING};
    if (asked.call == GET_STATE) return SUCCESS;
    if (state != before[asked.call]) return ILLEGAL_STATE;
    if (asked.fault == RUIN) return state = FAILED, NOT_SUPPORTED;
    if (asked.call == LOCK) pthread_mutex_lock(&gate);
    if (asked.call == UNLOCK) pthread_mutex_unlock(&gate);
    if (asked.call == CHECKPOINT) {
        saved = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        pread(memory, saved, size, 0);
        if (asked.fault != STAY) unlink(memory_path);
        close(memory);
    }
    if (asked.call == RESTORE) {
        memory = open(memory_path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
        pwrite(memory, saved, size, 0);
        munmap(saved, size);
    }
    state = after[asked.call];
    return SUCCESS;
}

static void *serve(void *listener) {
    for (request asked;;) {
        int caller = accept((long)listener, NULL, NULL);
        if (read(caller, &asked, sizeof asked) == sizeof asked) {
            int code = carry_out(asked);
            send(caller, &(reply){code, state}, sizeof(reply), MSG_NOSIGNAL);
        }
        close(caller);
    }
}

int cuInit(unsigned flags) { int code = fault(__func__, 0); initialised = !code; return code; }
int cuDeviceGet(int *out, int number) { return *out = 0; }
int cuCtxSetCurrent(void *context) { return SUCCESS; }

int cuGetErrorName(int code, const char **out) {
    *out = code == NOT_SUPPORTED ? "CUDA_ERROR_NOT_SUPPORTED" : code == ILLEGAL_STATE ? "CUDA_ERROR_ILLEGAL_STATE" : NULL;
    return *out ? SUCCESS : INVALID_VALUE;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    pthread_t thread;
    struct sockaddr_un address = address_of(getpid());
    long listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    bind(listener, (void *)&address, sizeof address);
    listen(listener, 16);
    return pthread_create(&thread, NULL, serve, (void *)listener);
}

int cuMemAlloc_v2(u64 *address, size_t bytes) {
    char *gpu = strtok(strdup(getenv("CUDA_VISIBLE_DEVICES")), ",");
    memory = open(beside_library(memory_path, "memory.%s.%d", gpu, getpid()), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    *address = 0;
    return ftruncate(memory, size = bytes);
}

int cuMemcpyHtoD_v2(u64 address, const void *data, size_t bytes) {
    pthread_mutex_lock(&gate);
    int code = pwrite(memory, data, bytes, address) != bytes;
    pthread_mutex_unlock(&gate);
    return code;
}

int cuMemcpyDtoH_v2(void *data, u64 address, size_t bytes) {
    pthread_mutex_lock(&gate);
    int code = pread(memory, data, bytes, address) != bytes;
    pthread_mutex_unlock(&gate);
    if (fault(__func__, 0)) *(char *)data ^= 1;
    return code;
}

/* The process that calls for a checkpoint. */

static int ask(const char *name, int call, int pid, const unsigned arguments[16], int *state_out) {
    char path[4096];
    reply answer = {NOT_INITIALIZED};
    if (!initialised) return NOT_INITIALIZED;
    for (int n = call == LOCK; arguments && n < 16; n++) /* All but the lock's timeout is reserved. */
        if (arguments[n]) return INVALID_VALUE;
    FILE *calls = fopen(beside_library(path, "calls"), "ae");
    fprintf(calls, "%s %d\n", name, pid);
    fclose(calls);
    request asked = {call, fault(name, pid)};
    if (asked.fault > 0) return asked.fault;
    struct sockaddr_un address = address_of(pid);
    int target = socket(AF_UNIX, SOCK_STREAM, 0);
    if (!connect(target, (void *)&address, sizeof address) && send(target, &asked, sizeof asked, MSG_NOSIGNAL) > 0)
        read(target, &answer, sizeof answer);
    close(target);
    if (state_out) *state_out = answer.state;
    return answer.code;
}

#ifndef OLD_DRIVER
int cuCheckpointProcessGetState(int pid, int *out) { return ask("GetState", GET_STATE, pid, NULL, out); }
int cuCheckpointProcessLock(int pid, void *arguments) { return ask("Lock", LOCK, pid, arguments, NULL); }
int cuCheckpointProcessCheckpoint(int pid, void *arguments) { return ask("Checkpoint", CHECKPOINT, pid, arguments, NULL); }
int cuCheckpointProcessRestore(int pid, void *arguments) { return ask("Restore", RESTORE, pid, arguments, NULL); }
int cuCheckpointProcessUnlock(int pid, void *arguments) { return ask("Unlock", UNLOCK, pid, arguments, NULL); }
#endif
