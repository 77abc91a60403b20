/* A stand-in for libnvidia-ml.so.1. Each call answers from the file `state` beside the library, which
 * nvml.py writes. A line is `DEVICE KEY VALUE`. DEVICE is 0 for the driver, and otherwise also the handle. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <glob.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <unistd.h>

enum { SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND = 6, INSUFFICIENT_SIZE };
enum { DRIVER = 0, HANDLES_PER_CARD = 16, MOST_SLICES = 7, HANG = -1 };
enum { GPU_SAMPLES = 1, UNSIGNED_INT = 1, LAG_US = 500000 };

typedef uintptr_t device;
typedef unsigned long long u64;
typedef struct { u64 total, free, used; } memory_v1;
typedef struct { unsigned version; u64 total, reserved, free, used; } memory_v2;
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } process_info;
typedef struct { unsigned pid; u64 time; unsigned sm, memory, encoder, decoder; } process_sample;
typedef struct { u64 time, value; } sample;

static int opened;

static void beside_library(char path[4096], const char *name) {
    Dl_info library;
    dladdr(&opened, &library);
    int folder = strrchr(library.dli_fname, '/') - library.dli_fname;
    snprintf(path, 4096, "%.*s/%s", folder, library.dli_fname, name);
}

/* Returns the value, which lasts until the thread's next call, or NULL. */
static char *get(device of, const char *key) {
    static __thread char line[16384];
    char path[4096], start[128], *found = NULL;
    beside_library(path, "state");
    int length = snprintf(start, sizeof start, "%lu %s ", of, key);
    FILE *state = fopen(path, "re");
    while (state && !found && fgets(line, sizeof line, state))
        if (!strncmp(line, start, length)) found = strtok(line + length, "\n");
    if (state) fclose(state);
    return found;
}

static u64 number(device of, const char *key) {
    char *value = get(of, key);
    return value ? strtoull(value, NULL, 10) : 0;
}

/* The error that the state gives this function, or else every function, on this device. */
static int failure(device of, const char *function) {
    int code;
    while ((code = number(of, function) ?: number(of, "error")) == HANG) usleep(20000);
    return code;
}

#define CHECK(of) do { int code = opened ? failure(of, __func__) : UNINITIALIZED; if (code) return code; } while (0)
#define ANSWER(of, key, out) do { \
    CHECK(of); if (!get(of, key)) return NOT_SUPPORTED; *(out) = number(of, key); } while (0)

static int text(device of, const char *key, char *out, unsigned size) {
    char *value = get(of, key);
    if (!value) return NOT_SUPPORTED;
    return snprintf(out, size, "%s", value) < (int)size ? SUCCESS : INSUFFICIENT_SIZE;
}

/* Finds the nth living process that has memory on the card through cuda_checkpoint.c. */
static int cuda_process(device of, unsigned nth, unsigned *pid, u64 *memory) {
    char name[256], pattern[4096];
    glob_t files;
    struct stat file;
    int found = 0, minor = number(of, "minor");
    snprintf(name, sizeof name, "memory.{%d,%s}.*", minor, get(of, "uuid"));
    beside_library(pattern, name);
    if (glob(pattern, GLOB_BRACE, NULL, &files)) return 0;
    for (size_t n = 0; n < files.gl_pathc && !found; n++) {
        *pid = atoi(strrchr(files.gl_pathv[n], '.') + 1);
        if ((found = !kill(*pid, 0) && !stat(files.gl_pathv[n], &file) && !nth--)) *memory = file.st_size;
    }
    globfree(&files);
    return found;
}

/* Finds the nth process that is alive or hidden, and whose kind has this letter. */
static int process(device of, char kind, unsigned nth, unsigned *pid, u64 *memory, unsigned *percent) {
    char *list = get(of, "processes"), kinds[4];
    int length;
    while (list && sscanf(list, "%u %llu %u %3s%n", pid, memory, percent, kinds, &length) == 4) {
        int there = strchr(kinds, 'H') || !kill(*pid, 0) || errno == EPERM;
        if (there && (!kind || strchr(kinds, kind)) && !nth--) return 1;
        list += length;
    }
    *percent = 0;
    return (!kind || kind == 'C') && cuda_process(of, nth, pid, memory);
}

static u64 used(device of) {
    unsigned pid, percent;
    u64 memory, sum = number(of, "used");
    for (unsigned n = 0; process(of, 0, n, &pid, &memory, &percent); n++) sum += memory == ~0ULL ? 0 : memory;
    return sum;
}

static int processes(device of, char kind, unsigned *count, process_info *out) {
    unsigned room = *count, pid, percent;
    u64 memory;
    for (*count = 0; process(of, kind, *count, &pid, &memory, &percent); ++*count)
        if (*count < room) out[*count] = (process_info){pid, memory, ~0U, ~0U};
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

const char *nvmlErrorString(int code) { return "Unknown Error"; }
int nvmlInitWithFlags(unsigned flags) { int code = failure(DRIVER, __func__); opened += !code; return code; }
int nvmlShutdown(void) { if (!opened) return UNINITIALIZED; opened--; return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { ANSWER(DRIVER, "count", count); return SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, device *out) {
    char key[32];
    CHECK(DRIVER);
    snprintf(key, sizeof key, "handle%u", index);
    if (!(*out = number(DRIVER, key))) return INVALID_ARGUMENT;
    return failure(*out, __func__);
}

int nvmlDeviceGetUUID(device of, char *out, unsigned size) { CHECK(of); return text(of, "uuid", out, size); }
int nvmlDeviceGetName(device of, char *out, unsigned size) { CHECK(of); return text(of, "name", out, size); }
int nvmlDeviceGetMinorNumber(device of, unsigned *out) { ANSWER(of, "minor", out); return SUCCESS; }

int nvmlDeviceGetCpuAffinity(device of, unsigned words, unsigned long *out) {
    CHECK(of);
    char *list = get(of, "cpus");
    if (!list) return NOT_SUPPORTED;
    memset(out, 0, words * sizeof *out);
    for (unsigned cpu, length; sscanf(list, "%u%n", &cpu, &length) == 1; list += length)
        if (cpu / 64 < words) out[cpu / 64] |= 1UL << cpu % 64;
    return SUCCESS;
}

/* The key `linkN` is 1 if NVLink reaches the card with handle N, and `pathN` is the level of the PCIe path. */
int nvmlDeviceGetP2PStatus(device of, device other, unsigned capability, unsigned *out) {
    enum { NVLINK = 2, STATUS_OK = 0, STATUS_NOT_SUPPORTED = 5 };
    char key[32];
    CHECK(of);
    CHECK(other);
    snprintf(key, sizeof key, "link%lu", other);
    *out = capability != NVLINK || number(of, key) ? STATUS_OK : STATUS_NOT_SUPPORTED;
    return SUCCESS;
}

int nvmlDeviceGetTopologyCommonAncestor(device of, device other, unsigned *out) {
    char key[32];
    CHECK(other);
    snprintf(key, sizeof key, "path%lu", other);
    ANSWER(of, key, out);
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(device of, memory_v1 *out) {
    ANSWER(of, "total", &out->total);
    out->used = used(of) + number(of, "reserved");
    out->free = out->total - out->used;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(device of, memory_v2 *out) {
    ANSWER(of, "total", &out->total);
    out->used = used(of);
    out->reserved = number(of, "reserved");
    out->free = out->total - out->used - out->reserved;
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(device of, unsigned out[2]) { ANSWER(of, "percent", out); return out[1] = 0; }

int nvmlDeviceGetComputeRunningProcesses_v3(device of, unsigned *count, process_info *out) {
    CHECK(of);
    return processes(of, 'C', count, out);
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(device of, unsigned *count, process_info *out) {
    CHECK(of);
    return processes(of, 'M', count, out);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(device of, unsigned *count, process_info *out) {
    CHECK(of);
    return processes(of, 'G', count, out);
}

int nvmlDeviceGetProcessUtilization(device of, process_sample *out, unsigned *count, u64 since) {
    unsigned room = out ? *count : 0, pid, percent;
    u64 memory;
    CHECK(of);
    if (!get(of, "percent")) return NOT_SUPPORTED;
    *count = 0;
    for (unsigned n = 0; process(of, 0, n, &pid, &memory, &percent); n++)
        if (percent && (*count)++ < room) out[*count - 1] = (process_sample){pid, since + 1, percent};
    return !*count ? NOT_FOUND : *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

/* The buffer has the latest burst of each engine, and for computing also a sample of the present. */
int nvmlDeviceGetSamples(device of, int engine, u64 since, int *type, unsigned *count, sample *out) {
    char key[32];
    sample all[2];
    unsigned found = 0;
    struct timeval now;
    CHECK(of);
    if (!get(of, "percent")) return NOT_SUPPORTED;
    snprintf(key, sizeof key, "burst%d", engine);
    gettimeofday(&now, NULL);
    if (number(of, key) > since) all[found++] = (sample){number(of, key), 40};
    if (engine == GPU_SAMPLES) all[found++] = (sample){now.tv_sec * 1000000ULL + now.tv_usec - LAG_US, number(of, "percent")};
    if (!found) return NOT_FOUND;
    *type = UNSIGNED_INT;
    *count = out && *count < found ? *count : found;
    if (out) memcpy(out, all, *count * sizeof *out);
    return SUCCESS;
}

int nvmlDeviceGetTotalEccErrors(device of, int uncorrected, int for_life, u64 *out) {
    ANSWER(of, !uncorrected ? "corrected" : for_life ? "uncorrected_ever" : "uncorrected", out);
    return SUCCESS;
}

int nvmlDeviceGetRemappedRows(device of, unsigned *fixed, unsigned *bad, unsigned *pending, unsigned *failed) {
    ANSWER(of, "remap_failed", failed);
    return *fixed = *bad = *pending = 0;
}

int nvmlDeviceGetMigMode(device of, unsigned *current, unsigned *pending) {
    ANSWER(of, "mig", current);
    *pending = *current;
    return SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(device of, unsigned *out) { CHECK(of); *out = MOST_SLICES; return SUCCESS; }

int nvmlDeviceGetMigDeviceHandleByIndex(device of, unsigned index, device *out) {
    CHECK(of);
    if (index >= MOST_SLICES) return INVALID_ARGUMENT;
    return get(*out = of + 1 + index, "uuid") ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetGpuInstanceId(device of, unsigned *out) { CHECK(of); *out = of % HANDLES_PER_CARD; return SUCCESS; }
int nvmlDeviceGetComputeInstanceId(device of, unsigned *out) { CHECK(of); return *out = 0; }
