/* The calls of the CUDA driver and cuBLAS that the back end makes, done on the host. Each checks its handles.
   A copy to the device reads its source as late as the driver may; all else is done at once. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_READY = 600 };
enum { CONTEXT = 0x1000, STREAM, EVENT, POOL, GRAPH, EXECUTABLE, CUBLAS, DESTROYED };
typedef void Kernel(unsigned blocks, unsigned threads, void **arguments);
typedef struct { Kernel *function; unsigned grid[3], block[3], shared; void **arguments, **extra; } NodeParameters;
typedef struct { NodeParameters launch; uint64_t values[32]; void *pointers[32]; } Node;
typedef struct { int kind, count; Node *nodes; } Handle;

static const size_t CAPACITY = 1 << 30, HEADER = 256;
static size_t used;
static __thread Handle *current;

static struct { void *to, *from; size_t size; } queued[1024];
static int queued_count;

static void drain(void) {
    for (int i = 0; i < queued_count; i++) memcpy(queued[i].to, queued[i].from, queued[i].size);
    queued_count = 0;
}
int cuEmulatorDrain(void) { drain(); return OK; }

static int make(Handle **handle, int kind) { (*handle = calloc(1, sizeof(Handle)))->kind = kind; return OK; }
#define NEED(handle, wanted) if (!current) return INVALID_CONTEXT; if (!(handle) || (handle)->kind != wanted) return INVALID_HANDLE

int cuInit(unsigned flags) { return flags ? INVALID_VALUE : OK; }
int cuDriverGetVersion(int *version) { *version = 13000; return OK; }
int cuDeviceGetCount(int *count) { *count = 1; return OK; }
int cuDeviceGet(int *device, int index) { *device = index; return OK; }
int cuDeviceGetName(char *name, int length, int device) { snprintf(name, length, "emulated GPU"); return OK; }
int cuDeviceGetAttribute(int *value, int which, int device) {
    *value = which == 75 ? 9 : which == 76 ? 0 : which == 16 ? 2 : which == 115 ? 1 : -1;
    return *value < 0 ? INVALID_VALUE : OK;
}
int cuDevicePrimaryCtxRetain(Handle **context, int device) { return make(context, CONTEXT); }
int cuCtxSetCurrent(Handle *context) { current = context; NEED(context, CONTEXT); return OK; }
int cuStreamCreate(Handle **stream, unsigned flags) { NEED(current, CONTEXT); return make(stream, STREAM); }
int cuStreamSynchronize(Handle *stream) { NEED(stream, STREAM); drain(); return OK; }
int cuStreamWaitEvent(Handle *stream, Handle *event, unsigned flags) { NEED(stream, STREAM); NEED(event, EVENT); return OK; }
int cuEventCreate(Handle **event, unsigned flags) { NEED(current, CONTEXT); return make(event, EVENT); }
int cuEventRecord(Handle *event, Handle *stream) { return cuStreamWaitEvent(stream, event, 0); }
int cuEventSynchronize(Handle *event) { NEED(event, EVENT); drain(); return OK; }
int cuEventQuery(Handle *event) { NEED(event, EVENT); return queued_count ? NOT_READY : OK; }
int cuEventDestroy(Handle *event) { NEED(event, EVENT); event->kind = DESTROYED; return OK; }

int cuDeviceGetDefaultMemPool(Handle **pool, int device) { return make(pool, POOL); }
int cuMemPoolSetAttribute(Handle *pool, int which, uint64_t *value) { NEED(pool, POOL); return which == 4 && *value == UINT64_MAX ? OK : INVALID_VALUE; }
int cuMemPoolTrimTo(Handle *pool, size_t kept) { NEED(pool, POOL); return OK; }
int cuMemGetInfo(size_t *spare, size_t *total) { *spare = CAPACITY - used, *total = CAPACITY; return OK; }
int cuMemHostAlloc(void **memory, size_t size, unsigned flags) { *memory = malloc(size); return OK; }
int cuMemAlloc(char **memory, size_t size) {
    if (used + size > CAPACITY) return OUT_OF_MEMORY;
    char *start = memset(aligned_alloc(HEADER, size + 2 * HEADER), 0xFF, size + 2 * HEADER);
    used += *(size_t *)start = size, *memory = start + HEADER;
    return OK;
}
int cuMemAllocAsync(char **memory, size_t size, Handle *stream) { NEED(stream, STREAM); return cuMemAlloc(memory, size); }
int cuMemFreeAsync(char *memory, Handle *stream) {
    NEED(stream, STREAM);
    drain();
    size_t size = *(size_t *)(memory - HEADER);
    for (size_t i = 0; i < HEADER; i++) if (memory[size + i] != (char)0xFF) return INVALID_VALUE; /* an overrun */
    used -= size, free(memset(memory - HEADER, 0xFF, HEADER + size));
    return OK;
}
int cuMemcpyHtoDAsync(void *to, void *from, size_t size, Handle *stream) {
    NEED(stream, STREAM);
    if (queued_count == sizeof queued / sizeof *queued) drain();
    queued[queued_count].to = to, queued[queued_count].from = from, queued[queued_count++].size = size;
    return OK;
}
int cuMemcpyDtoHAsync(void *to, void *from, size_t size, Handle *stream) { return cuMemcpyHtoDAsync(to, from, size, stream); }
int cuMemcpyDtoD(void *to, void *from, size_t size) { NEED(current, CONTEXT); drain(); memcpy(to, from, size); return OK; }
int cuCtxSynchronize(void) { NEED(current, CONTEXT); drain(); return OK; }

/* A module's image is the path of a translated kernel. */
int cuModuleLoadData(void **module, const char *image) { return (*module = dlopen(image, RTLD_NOW)) ? OK : INVALID_VALUE; }
int cuModuleGetFunction(void **function, void *module, const char *name) { return (*function = dlsym(module, name)) ? OK : INVALID_VALUE; }
int cuLaunchKernel(Kernel *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, Handle *stream, void **arguments, void **extra) {
    NEED(stream, STREAM);
    if (gy * gz * by * bz != 1 || shared || extra) return INVALID_VALUE;
    drain();
    function(gx, bx, arguments);
    return OK;
}

int cuGraphCreate(Handle **graph, unsigned flags) { make(graph, GRAPH); (*graph)->nodes = calloc(4096, sizeof(Node)); return OK; }
int cuGraphAddKernelNode(Node **added, Handle *graph, Node **needs, size_t count, NodeParameters *launch) {
    NEED(graph, GRAPH);
    Node *node = *added = graph->nodes + graph->count++;
    for (size_t i = 0; i < count; i++) if (needs[i] < graph->nodes || needs[i] >= node) return INVALID_VALUE;
    node->launch = *launch;
    /* The driver knows how many arguments there are. Here, the table ends where its first value begins. */
    for (int i = 0; launch->arguments + i < (void **)launch->arguments[0]; i++)
        node->values[i] = *(uint64_t *)launch->arguments[i], node->pointers[i] = node->values + i;
    return OK;
}
int cuGraphInstantiateWithFlags(Handle **ready, Handle *graph, uint64_t flags) {
    NEED(graph, GRAPH);
    make(ready, EXECUTABLE), (*ready)->nodes = graph->nodes, (*ready)->count = graph->count;
    return OK;
}
int cuGraphDestroy(Handle *graph) { NEED(graph, GRAPH); graph->kind = DESTROYED; return OK; }
int cuGraphExecDestroy(Handle *ready) { NEED(ready, EXECUTABLE); ready->kind = DESTROYED; return OK; }
int cuGraphLaunch(Handle *ready, Handle *stream) {
    NEED(ready, EXECUTABLE);
    int status = OK;
    for (Node *n = ready->nodes; n < ready->nodes + ready->count && !status; n++) {
        unsigned *g = n->launch.grid, *b = n->launch.block;
        status = cuLaunchKernel(n->launch.function, g[0], g[1], g[2], b[0], b[1], b[2], n->launch.shared, stream, n->pointers, n->launch.extra);
    }
    return status;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
    return OK;
}

enum { FLOAT32 = 0, BFLOAT16 = 14, COMPUTE_32F = 68, COMPUTE_TF32 = 77, CUBLAS_INVALID_VALUE = 7 };
int cublasCreate_v2(Handle **handle) { return make(handle, CUBLAS); }
int cublasGetVersion_v2(Handle *handle, int *version) { *version = 120900; return OK; }
int cublasSetStream_v2(Handle *handle, Handle *stream) { return stream->kind == STREAM ? OK : CUBLAS_INVALID_VALUE; }
int cublasSetWorkspace_v2(Handle *handle, uintptr_t memory, size_t size) { return memory % 256 ? CUBLAS_INVALID_VALUE : OK; }

static inline float element(void *matrix, size_t index, int type, int compute) {
    union { uint32_t bits; float value; } v = {type == BFLOAT16 ? ((uint16_t *)matrix)[index] << 16 : ((uint32_t *)matrix)[index]};
    if (compute == COMPUTE_TF32) v.bits = (v.bits + 0x1000) & 0xFFFFE000;
    return v.value;
}

/* Column-major. It also holds the back end to its promise of one alignment. */
int cublasGemmEx(Handle *handle, int turn_a, int turn_b, int m, int n, int k, float *alpha, void *a, int a_type, int lda,
                 void *b, int b_type, int ldb, float *beta, float *c, int c_type, int ldc, int compute, int algorithm) {
    if (handle->kind != CUBLAS || lda < (turn_a ? k : m) || ldb < (turn_b ? n : k) || ldc < m || a_type != b_type || c_type != FLOAT32
        || (compute != COMPUTE_32F && compute != COMPUTE_TF32) || algorithm != -1 || ((uintptr_t)a | (uintptr_t)b | (uintptr_t)c) % 256)
        return CUBLAS_INVALID_VALUE;
    /* cuBLAS is another copy of this library, and the queue is the driver's. */
    ((int (*)(void))dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), "cuEmulatorDrain"))();
    for (size_t j = 0; j < n; j++)
        for (size_t i = 0; i < m; i++) {
            float sum = 0;
            for (size_t d = 0; d < k; d++)
                sum += element(a, turn_a ? i * lda + d : d * lda + i, a_type, compute) * element(b, turn_b ? d * ldb + j : j * ldb + d, b_type, compute);
            c[j * ldc + i] = *alpha * sum + (*beta ? *beta * c[j * ldc + i] : 0);
        }
    return OK;
}
