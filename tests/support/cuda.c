/* A stand-in for libcuda.so.1 and libamdhip64.so, which lists the GPUs whose device files it can open.
 * FAKE_GPUS has a word for each GPU: its UUID in hexadecimal, then `:FILE` for each of its files.
 * FAKE_DRIVER=strict fails if any GPU cannot be opened, and FAKE_DRIVER=blind lists them all regardless. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS, NO_DEVICE = 100, INVALID_DEVICE, UNKNOWN = 999, MOST = 64 };

static char *uuids[MOST];
static int count;

int cuInit(unsigned flags) {
    char *rest = strdup(getenv("FAKE_GPUS") ?: ""), *mode = getenv("FAKE_DRIVER") ?: "", *gpu, *file;
    for (count = 0; (gpu = strsep(&rest, " ")) && *gpu;) {
        int usable = 1;
        uuids[count] = strsep(&gpu, ":");
        while ((file = strsep(&gpu, ":"))) usable &= !close(open(file, O_RDWR));
        if (!usable && !strcmp(mode, "strict")) return UNKNOWN;
        count += usable || !strcmp(mode, "blind");
    }
    return count ? SUCCESS : NO_DEVICE;
}

int cuDeviceGetCount(int *out) { *out = count; return SUCCESS; }
int cuDeviceGet(int *out, int number) { *out = number; return number < count ? SUCCESS : INVALID_DEVICE; }
int hipGetDeviceCount(int *out) { return cuInit(0) ?: cuDeviceGetCount(out); }

int cuDeviceGetUuid_v2(unsigned char out[16], int device) {
    for (int n = 0; n < 16; n++) sscanf(uuids[device] + 2 * n, "%2hhx", out + n);
    return SUCCESS;
}
