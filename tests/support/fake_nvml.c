/* Stands in for libnvidia-ml.so.1, under the real Python binding. GPU_MODE_FILE names a file holding one word:
   healthy, lost, hung, unified or ecc. It affects GPU 1 of 2. What is not defined here counts as not supported. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, INVALID = 2, NOT_SUPPORTED = 3, LOST = 15 };

static int is(long gpu, const char *mode) {
    char word[32] = "";
    FILE *file = fopen(getenv("GPU_MODE_FILE"), "r");
    if (file) { if (fscanf(file, "%31s", word) != 1) word[0] = 0; fclose(file); }
    return gpu == 2 && strcmp(word, mode) == 0;
}
#define ASK(gpu) while (is(gpu, "hung")) usleep(20000); if (is(gpu, "lost")) return LOST

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { strcpy(out, "580.65"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *gpu) { *gpu = index + 1; return OK; }
int nvmlDeviceGetUUID(long gpu, char *out, unsigned size) { sprintf(out, "GPU-%ld", gpu); return OK; }
int nvmlDeviceGetName(long gpu, char *out, unsigned size) { strcpy(out, "NVIDIA H100"); return OK; }
int nvmlDeviceGetPciInfo_v3(long gpu, char *info) { sprintf(info + 36, "00000000:%lX:00.0", 0x1A + gpu); return OK; }
int nvmlDeviceGetTemperature(long gpu, int sensor, unsigned *out) { ASK(gpu); *out = 60 + gpu; return OK; }
int nvmlDeviceGetTemperatureThreshold(long gpu, int which, unsigned *out) { *out = 89; return OK; }
int nvmlDeviceGetPowerUsage(long gpu, unsigned *out) { ASK(gpu); *out = 350500; return OK; }
int nvmlDeviceGetUtilizationRates(long gpu, unsigned *out) { out[0] = out[1] = 0; return OK; }
int nvmlDeviceGetClockInfo(long gpu, int which, unsigned *out) { *out = 1980; return OK; }
int nvmlDeviceGetCurrPcieLinkWidth(long gpu, unsigned *out) { *out = 16; return OK; }
int nvmlDeviceGetCurrentClocksThrottleReasons(long gpu, unsigned long long *out) { *out = 1; return OK; }
int nvmlDeviceGetNvLinkState(long gpu, unsigned link, unsigned *out) { *out = 1; return link < 18 ? OK : INVALID; }
int nvmlDeviceGetNvLinkErrorCounter(long gpu, unsigned link, int which, unsigned long long *out) { *out = 1; return OK; }
int nvmlDeviceGetRemappedRows(long gpu, unsigned *a, unsigned *b, unsigned *c, unsigned *d) { *a = *b = *c = *d = 0; return OK; }
int nvmlDeviceGetMemoryInfo(long gpu, unsigned long long *out) { out[2] = 5ULL << 30; return is(gpu, "unified") ? NOT_SUPPORTED : OK; }
int nvmlDeviceGetTotalEccErrors(long gpu, int uncorrected, int which, unsigned long long *out) {
    *out = uncorrected && is(gpu, "ecc") ? 2 : 0;
    return is(gpu, "unified") ? NOT_SUPPORTED : OK;
}
