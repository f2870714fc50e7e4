/* Runs a translated kernel. Warps take turns from barrier to barrier, last first, and a warp's lanes from shuffle to
   shuffle. REGISTERS and SHARED_BYTES are defined by the translation. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint8_t u8; typedef uint16_t u16; typedef uint32_t u32; typedef uint64_t u64; typedef unsigned __int128 u128;
typedef int8_t s8; typedef int16_t s16; typedef int32_t s32; typedef int64_t s64; typedef __int128 s128;
typedef float f32; typedef double f64; typedef _Float16 f16;
typedef union { u8 u8; u16 u16; u32 u32; u64 u64; s8 s8; s16 s16; s32 s32; s64 s64; f16 f16; f32 f32; f64 f64; } Value;
enum { RUNNING, SHUFFLING, WAITING, DONE };
typedef struct { Value r[REGISTERS]; int state, resume; u32 offered, shown; } Thread;

static Thread threads[1024];
static char shared_memory[SHARED_BYTES + 1] __attribute__((aligned(16)));
static u32 ntid, ctaid, nctaid;
static void **parameters;
static void advance(Thread *t, u32 tid);

static void require(int holds, const char *what) { if (!holds) { fprintf(stderr, "%s\n", what); abort(); } }
static char *global_at(u64 address, int size) { require(address % size == 0, "misaligned address"); return (char *)address; }
static char *shared_at(u32 offset, int size) {
    require(offset % size == 0 && offset + size <= SHARED_BYTES, "bad shared address");
    return shared_memory + offset;
}
static u16 to_bf16(u32 bits) { return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16; }
static f32 fma_down(f32 a, f32 b, f32 c) { f64 exact = (f64)a * b + c; f32 near = exact; return near > exact ? nextafterf(near, -INFINITY) : near; }
static u64 insert_bits(u64 field, u64 into, u32 at, u32 count) { u64 mask = ((1ull << count) - 1) << at; return into & ~mask | field << at & mask; }
static u32 permute(u64 bytes, u32 order) {
    u32 result = 0;
    for (int i = 0; i < 4; i++, order >>= 4) {
        u8 byte = bytes >> 8 * (order & 7);
        result |= (u32)(order & 8 ? (byte & 128 ? 255 : 0) : byte) << 8 * i;
    }
    return result;
}

static int run_warp(u32 first) {
    for (Thread *lanes = threads + first;;) {
        int shuffling = 0, waiting = 0;
        for (int i = 31; i >= 0; i--) if (lanes[i].state != DONE) advance(lanes + i, first + i);
        for (int i = 0; i < 32; i++) shuffling += lanes[i].state == SHUFFLING, waiting += lanes[i].state == WAITING;
        if (!shuffling) return waiting;
        require(shuffling == 32, "only part of a warp reached a shuffle");
        for (int i = 0; i < 32; i++) lanes[i].shown = lanes[i].offered;
    }
}

void kernel(u32 blocks, u32 block_threads, void **arguments) {
    require(blocks > 0 && block_threads % 32 == 0 && block_threads > 0 && block_threads <= MAX_THREADS, "bad geometry");
    nctaid = blocks, ntid = block_threads, parameters = arguments;
    for (ctaid = blocks; ctaid-- > 0;) {
        memset(shared_memory, 0xFF, SHARED_BYTES);
        for (u32 i = 0; i < ntid; i++) threads[i].state = RUNNING, threads[i].resume = 0;
        for (u32 waiting = ntid; waiting;) {
            waiting = 0;
            for (u32 end = ntid; end; end -= 32) waiting += run_warp(end - 32);
            require(waiting == 0 || waiting == ntid, "only part of a block reached a barrier");
        }
    }
}
