// What the simulated libraries share with the simulated driver.
#include <cstddef>
#include <functional>

// Adds work to the stream, or to the graph that it is capturing. Returns a CUresult.
int enqueue(void* stream, std::function<void()> work);
// Whether the bytes lie within one allocation of device memory.
bool is_on_device(const void* start, size_t size);
bool has_context();
// Counts what has to be destroyed before the process ends.
void count_object(int change);
// Runs a grid. False if the threads of a warp or a block part ways at a barrier.
bool run_grid(void (*thread)(const void*), const void* argument, unsigned blocks, unsigned threads);
