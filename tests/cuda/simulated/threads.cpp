// GPU threads as coroutines. A warp runs as far ahead as barriers let it, and the order is reversed
// in every other block, so a missing barrier gives wrong numbers.
#include <setjmp.h>
#include <ucontext.h>

#include "device.h"

struct Index { unsigned x; };
Index threadIdx, blockIdx, blockDim, gridDim;

float from_half_bits(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
unsigned short to_half_bits(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }

namespace {
enum State { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, DONE };
struct Thread {
  jmp_buf place;
  State state;
  bool is_started;
  alignas(16) char stack[1 << 16];
} threads[1024];
jmp_buf scheduler;
void (*body)(const void*);
const void* body_argument;

void pause_at(State state) {
  threads[threadIdx.x].state = state;
  if (!_setjmp(threads[threadIdx.x].place)) _longjmp(scheduler, 1);
}

void serve() {
  for (;; pause_at(DONE)) body(body_argument);
}

void start(Thread& thread) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {thread.stack, 0, sizeof thread.stack};
  makecontext(&context, serve, 0);
  thread.is_started = true;
  setcontext(&context);
}

void resume(unsigned number) {
  threadIdx.x = number;
  if (_setjmp(scheduler)) return;
  if (threads[number].is_started) _longjmp(threads[number].place, 1);
  start(threads[number]);
}

// Where all the warp's threads stopped, or READY if they stopped in different places.
State run_warp(unsigned first, unsigned flip) {
  State state;
  do {
    for (unsigned lane = 0; lane < 32; lane++) resume(first + (lane ^ flip));
    state = threads[first].state;
    for (unsigned lane = 0; lane < 32; lane++)
      if (threads[first + lane].state != state) return READY;
  } while (state == AT_WARP_BARRIER);
  return state;
}

bool run_block(bool backwards) {
  for (const unsigned warps = blockDim.x / 32;;) {
    unsigned done = 0;
    for (unsigned i = 0; i < warps; i++) {
      const State state = run_warp(32 * (backwards ? warps - 1 - i : i), backwards ? 31 : 0);
      if (state == READY) return false;
      done += state == DONE;
    }
    if (done) return done == warps;
  }
}
}  // namespace

void __syncthreads() { pause_at(AT_BLOCK_BARRIER); }
void __syncwarp() { pause_at(AT_WARP_BARRIER); }

bool run_grid(void (*thread)(const void*), const void* argument, unsigned blocks, unsigned width) {
  body = thread, body_argument = argument, gridDim.x = blocks, blockDim.x = width;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
    if (!run_block(blockIdx.x % 2)) return false;
  return true;
}
