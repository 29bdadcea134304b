/* Stands in for libnvidia-ml.so.1. Every call answers from the host that $STAND_IN_HOST names. */
#include "host.h"
#include <stdint.h>

enum { OK, INVALID_ARGUMENT = 2, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 6, INSUFFICIENT_SIZE, NOT_LOADED = 9 };

/* A handle: the card's index plus one in the high byte, the MIG instance's plus one in the low byte. */
typedef uintptr_t Device;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory2;
typedef struct { unsigned pid; unsigned long long used; } Process;

static __thread char uuid[96];
static const char *host(void) { return getenv("STAND_IN_HOST") ?: ""; }
static Device card(unsigned index) { return (Device)(index + 1) << 8; }
static unsigned index_of(Device device) { return (device >> 8) - 1; }

static int copy(const char *value, char *out, unsigned size) {
    if (!value) return NOT_SUPPORTED;
    return snprintf(out, size, "%.*s", (int)strcspn(value, "\n"), value) < (int)size ? OK : INSUFFICIENT_SIZE;
}

static int give(const char *scope, const char *key, unsigned *out) {
    *out = number(scope, key);
    return fact(scope, key) ? OK : NOT_SUPPORTED;
}

/* Reads the description, sets `uuid`, and gives the error that this call is described to have. */
static int enter(const char *function, Device device) {
    char hung[4096];
    snprintf(hung, sizeof hung, "%s/hung", host());
    while (!access(hung, F_OK)) usleep(20000);
    read_description(host());
    if (!description[0]) return NOT_LOADED;
    if (!device || fact("host", function)) return number("host", function);
    char place[32];
    snprintf(place, sizeof place, device & 255 ? "%u:%u" : "%u", index_of(device), (unsigned)(device & 255) - 1);
    if (copy(fact(place, "uuid"), uuid, sizeof uuid)) return NOT_FOUND;
    return number(uuid, function) ?: number(uuid, "*");
}
#define ENTER(device) do { int error = enter(__func__, device); if (error) return error; } while (0)

int nvmlInitWithFlags(unsigned flags) { ENTER(0); return OK; }
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int error) { return "Stand-in Error"; }

int nvmlSystemGetDriverVersion(char *out, unsigned size) { ENTER(0); return copy(fact("host", "driver"), out, size); }
int nvmlSystemGetCudaDriverVersion(unsigned *out) { ENTER(0); return give("host", "cuda", out); }
int nvmlSystemGetCudaDriverVersion_v2(unsigned *out) { ENTER(0); return give("host", "cuda", out); }
int nvmlDeviceGetCount_v2(unsigned *out) { ENTER(0); return give("host", "count", out); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *out) { ENTER(card(index)); *out = card(index); return OK; }
int nvmlDeviceGetHandleByUUID(const char *wanted, Device *out) {
    ENTER(0);
    return (*out = number(wanted, "handle")) ? OK : NOT_FOUND;
}
int nvmlDeviceGetIndex(Device d, unsigned *out) { ENTER(d); *out = d & 255 ? (d & 255) - 1 : index_of(d); return OK; }
int nvmlDeviceGetUUID(Device d, char *out, unsigned size) { ENTER(d); return copy(uuid, out, size); }
int nvmlDeviceGetName(Device d, char *out, unsigned size) { ENTER(d); return copy(fact(uuid, "name"), out, size); }
int nvmlDeviceGetBrand(Device d, unsigned *out) { ENTER(d); return give(uuid, "brand", out); }
int nvmlDeviceGetMinorNumber(Device d, unsigned *out) { ENTER(d); return give(uuid, "node", out); }
int nvmlDeviceGetGpuInstanceId(Device d, unsigned *out) { ENTER(d); *out = d & 255; return *out ? OK : NOT_SUPPORTED; }
int nvmlDeviceGetComputeInstanceId(Device d, unsigned *out) { ENTER(d); *out = 0; return d & 255 ? OK : NOT_SUPPORTED; }
/* As in nvml.h: `kind` is 1 for uncorrected errors, and `counter` is 1 for those of the card's whole life. */
int nvmlDeviceGetTotalEccErrors(Device d, int kind, int counter, unsigned long long *out) {
    ENTER(d);
    *out = number(uuid, !kind ? "ecc_corrected" : counter ? "ecc_aggregate" : "ecc_volatile");
    return fact(uuid, "ecc_volatile") ? OK : NOT_SUPPORTED;
}
int nvmlDeviceGetComputeMode(Device d, unsigned *out) { ENTER(d); return give(uuid, "compute_mode", out); }
int nvmlDeviceGetNumGpuCores(Device d, unsigned *out) { ENTER(d); return give(uuid, "cores", out); }
int nvmlDeviceGetMaxClockInfo(Device d, int clock, unsigned *out) { ENTER(d); return give(uuid, "clock", out); }
int nvmlDeviceGetCudaComputeCapability(Device d, unsigned *major, unsigned *minor) {
    ENTER(d);
    return give(uuid, "major", major) ?: give(uuid, "minor", minor);
}

int nvmlDeviceGetMigMode(Device d, unsigned *now, unsigned *pending) {
    ENTER(d);
    return give(uuid, "mig", now) ?: give(uuid, "mig", pending);
}
int nvmlDeviceGetMaxMigDeviceCount(Device d, unsigned *out) { ENTER(d); *out = fact(uuid, "mig") ? 7 : 0; return OK; }
int nvmlDeviceIsMigDeviceHandle(Device d, unsigned *out) { ENTER(d); *out = (d & 255) != 0; return OK; }
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Device d, Device *out) { ENTER(d); *out = d & ~255; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(Device d, unsigned index, Device *out) {
    ENTER(d + index + 1);
    *out = d + index + 1;
    return OK;
}

static int pair(const char *kind, Device other, unsigned *out) {
    char key[32];
    snprintf(key, sizeof key, "%s.%u", kind, index_of(other));
    return give(uuid, key, out);
}
int nvmlDeviceGetTopologyCommonAncestor(Device a, Device b, unsigned *out) { ENTER(a); return pair("pcie", b, out); }
int nvmlDeviceGetP2PStatus(Device a, Device b, int capability, unsigned *out) {
    ENTER(a);
    if (capability == 2) return pair("nvlink", b, out);
    return *out = 0, OK;
}

static int memory(Memory2 *out) {
    if (number(uuid, "mig")) return NO_PERMISSION;
    if (number(uuid, "unified")) return NOT_SUPPORTED;
    out->total = number(uuid, "total") << 20;
    out->reserved = number(uuid, "reserved") << 20;
    out->used = used_mib(host(), "/proc", uuid, 0) << 20;
    if (out->used > out->total - out->reserved) out->used = out->total - out->reserved;
    out->free = out->total - out->reserved - out->used;
    return OK;
}
int nvmlDeviceGetMemoryInfo_v2(Device d, Memory2 *out) { ENTER(d); return memory(out); }
int nvmlDeviceGetMemoryInfo(Device d, Memory *out) {
    ENTER(d);
    Memory2 figures = {0};
    int error = memory(&figures);
    *out = (Memory){figures.total, figures.free, figures.used + figures.reserved};
    return error;
}

/* "GPU busy" and "memory bus busy", as an H100 showed them for GCNs of Cora's size and for full-batch GraphSAGE. */
int nvmlDeviceGetUtilizationRates(Device d, unsigned out[2]) {
    ENTER(d);
    if (d & 255 || number(uuid, "mig")) return NOT_SUPPORTED;
    Workers on = workers_on(host(), "/proc", uuid);
    int all = on.light + on.heavy;
    out[0] = on.heavy ? (all == 1 ? 98 : 100) : all > 2 ? 99 : (unsigned[]){0, 14, 92}[all];
    out[1] = on.heavy ? (all == 1 ? 77 : all == 2 ? 68 : 66) : all > 2 ? 2 : all == 2;
    return OK;
}

/* The versions of this call differ in the size of an entry. */
static int processes(unsigned *count, char *out, size_t size) {
    if (number(uuid, "mig")) return NO_PERMISSION;
    User users[MAX_USERS];
    unsigned room = *count;
    *count = number("host", "hidden_pids") ? 0 : users_of(host(), "/proc", "use", uuid, users);
    if (*count > room) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++, out += size) {
        memset(out, 255, size);
        *(Process *)out = (Process){users[i].pid, number("host", "process_memory") ? users[i].value << 20 : -1};
    }
    return OK;
}
int nvmlDeviceGetComputeRunningProcesses(Device d, unsigned *n, char *out) { ENTER(d); return processes(n, out, 16); }
int nvmlDeviceGetComputeRunningProcesses_v2(Device d, unsigned *n, char *out) { ENTER(d); return processes(n, out, 24); }
int nvmlDeviceGetComputeRunningProcesses_v3(Device d, unsigned *n, char *out) {
    ENTER(d);
    return processes(n, out, number("host", "process_v3_size"));
}
int nvmlDeviceGetGraphicsRunningProcesses_v3(Device d, unsigned *n, char *out) { ENTER(d); *n = 0; return OK; }

/* nvitop asks for these too, and logs a traceback for each one that is missing. */
#define UNSUPPORTED(function) int function(void) { return NOT_SUPPORTED; }
UNSUPPORTED(nvmlDeviceGetClockInfo)
UNSUPPORTED(nvmlDeviceGetDecoderUtilization)
UNSUPPORTED(nvmlDeviceGetDisplayActive)
UNSUPPORTED(nvmlDeviceGetDisplayMode)
UNSUPPORTED(nvmlDeviceGetDriverModel)
UNSUPPORTED(nvmlDeviceGetEncoderUtilization)
UNSUPPORTED(nvmlDeviceGetFanSpeed)
UNSUPPORTED(nvmlDeviceGetPciInfo_v3)
UNSUPPORTED(nvmlDeviceGetPcieThroughput)
UNSUPPORTED(nvmlDeviceGetPerformanceState)
UNSUPPORTED(nvmlDeviceGetPersistenceMode)
UNSUPPORTED(nvmlDeviceGetPowerManagementLimit)
UNSUPPORTED(nvmlDeviceGetPowerUsage)
UNSUPPORTED(nvmlDeviceGetTemperature)
