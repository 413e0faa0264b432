// Stands in for cuBLASLt: D = alpha op(A) op(B) + bias, column-major, from the descriptors alone.
// The numbers are those of cublasLt.h.
#include <cstdlib>
#include <cstring>
#include <vector>

#include "numbers.h"

namespace {
enum { SUCCESS, NOT_INITIALIZED, INVALID_VALUE = 7, EXECUTION_FAILED = 13, NOT_SUPPORTED = 15 };
struct Operation { int compute, transpose_a, transpose_b, epilogue = 1; const void* bias; };
struct Layout {
  Type type;
  int64_t rows, columns, leading;
  int count = 1;
  int64_t step;
  bool fits(const void* start, uint64_t alignment) const {
    const int64_t elements = (count - 1) * step + (columns - 1) * leading + rows;
    return is_on_device(start, elements * size_of(type)) && (uint64_t)start % alignment == 0;
  }
};
struct Preference { uint64_t workspace; uint32_t reductions, alignment[4] = {256, 256, 256, 256}; };
struct Result { uint64_t algorithm[8]; size_t workspace; int state, rest[5]; };

template <class T> int set(T& field, const void* value, size_t size) {
  return size == sizeof field ? memcpy(&field, value, size), SUCCESS : INVALID_VALUE;
}

// Each row of op(A), or each column of op(B), as a run of floats.
std::vector<float> runs(const void* start, Layout l, int64_t batch, bool by_column, bool tf32) {
  std::vector<float> packed(l.rows * l.columns);
  for (int64_t c = 0; c < l.columns; c++)
    for (int64_t r = 0; r < l.rows; r++)
      packed[by_column ? c * l.rows + r : r * l.columns + c] =
          load(start, batch * l.step + c * l.leading + r, l.type, tf32);
  return packed;
}

bool agree(Operation* o, Layout* a, Layout* b, Layout* d) {
  return (o->transpose_a ? a->columns : a->rows) == d->rows &&
         (o->transpose_b ? b->rows : b->columns) == d->columns &&
         (o->transpose_a ? a->rows : a->columns) == (o->transpose_b ? b->columns : b->rows) &&
         a->count == d->count && b->count == d->count && a->type == b->type &&
         (d->type == a->type || d->type == SINGLE) && (o->compute == 68 || a->type == SINGLE);
}
}  // namespace

extern "C" {
int cublasLtCreate(void** made) { return has_context() ? count_object(1), *made = made, SUCCESS : NOT_INITIALIZED; }
int cublasLtDestroy(void*) { return count_object(-1), SUCCESS; }
const char* cublasLtGetStatusName(int) { return "a simulated failure"; }

int cublasLtMatmulDescCreate(Operation** made, int compute, int scale) {
  return *made = new Operation{compute}, (compute == 68 || compute == 77) && !scale ? SUCCESS : INVALID_VALUE;
}
int cublasLtMatmulDescDestroy(Operation* o) { return delete o, SUCCESS; }
int cublasLtMatmulDescSetAttribute(Operation* o, int attribute, const void* value, size_t size) {
  if (attribute == 3) return set(o->transpose_a, value, size);
  if (attribute == 4) return set(o->transpose_b, value, size);
  if (attribute == 7) return set(o->epilogue, value, size);
  return attribute == 8 ? set(o->bias, value, size) : INVALID_VALUE;
}

int cublasLtMatrixLayoutCreate(Layout** made, int type, int64_t rows, int64_t columns, int64_t leading) {
  *made = new Layout{type == 0 ? SINGLE : type == 2 ? HALF : BRAIN, rows, columns, leading};
  return rows && columns && leading >= rows ? SUCCESS : INVALID_VALUE;
}
int cublasLtMatrixLayoutDestroy(Layout* l) { return delete l, SUCCESS; }
int cublasLtMatrixLayoutSetAttribute(Layout* l, int attribute, const void* value, size_t size) {
  return attribute == 5 ? set(l->count, value, size) : attribute == 6 ? set(l->step, value, size) : INVALID_VALUE;
}

int cublasLtMatmulPreferenceCreate(Preference** made) { return *made = new Preference{}, SUCCESS; }
int cublasLtMatmulPreferenceDestroy(Preference* p) { return delete p, SUCCESS; }
int cublasLtMatmulPreferenceSetAttribute(Preference* p, int attribute, const void* value, size_t size) {
  if (attribute == 1) return set(p->workspace, value, size);
  if (attribute == 3) return set(p->reductions, value, size);
  return attribute >= 5 && attribute <= 8 ? set(p->alignment[attribute - 5], value, size) : INVALID_VALUE;
}

// The algorithm needs all the alignment that it was promised. Before it come those that a test
// wants refused at run time, which need no alignment and no workspace.
int cublasLtMatmulAlgoGetHeuristic(void*, Operation* o, Layout* a, Layout* b, Layout*, Layout* d,
                                   Preference* p, int wanted, Result* results, int* found) {
  if (!has_context()) return NOT_INITIALIZED;
  if (!agree(o, a, b, d) || p->workspace < WORKSPACE) return INVALID_VALUE;
  const char* refused = getenv("SIMULATED_REFUSED_ALGORITHMS");
  for (*found = 0; refused && *found < atoi(refused) && *found < wanted;) results[(*found)++] = {};
  if (*found < wanted)
    results[(*found)++] = {{p->alignment[0], p->alignment[1], p->alignment[3]}, WORKSPACE, SUCCESS};
  return SUCCESS;
}

int cublasLtMatmul(void*, Operation* op, const float* alpha, const void* A, Layout* la, const void* B,
                   Layout* lb, const float* beta, const void*, Layout*, void* D, Layout* ld,
                   const uint64_t* algorithm, void* workspace, size_t workspace_bytes, void* stream) {
  const Operation o = *op;
  const Layout a = *la, b = *lb, d = *ld;
  const bool has_bias = o.epilogue == 4;
  if (!algorithm[0] || *alpha != 1 || *beta != 0 || (!has_bias && o.epilogue != 1)) return NOT_SUPPORTED;
  if (!agree(op, la, lb, ld) || !a.fits(A, algorithm[0]) || !b.fits(B, algorithm[1]) ||
      !d.fits(D, algorithm[2]) || (has_bias && !is_on_device(o.bias, d.rows * size_of(d.type))) ||
      workspace_bytes < WORKSPACE || !is_on_device(workspace, workspace_bytes) || (uint64_t)workspace % 256)
    return INVALID_VALUE;
  return enqueue(stream, [=] {
    memset(workspace, 0xff, workspace_bytes);
    const int64_t depth = o.transpose_a ? a.rows : a.columns;
    for (int64_t batch = 0; batch < d.count; batch++) {
      const auto left = runs(A, a, batch, o.transpose_a, o.compute == 77);
      const auto right = runs(B, b, batch, !o.transpose_b, o.compute == 77);
      for (int64_t c = 0; c < d.columns; c++)
        for (int64_t r = 0; r < d.rows; r++)
          store(D, batch * d.step + c * d.leading + r, d.type,
                dot(&left[r * depth], &right[c * depth], depth) + (has_bias ? load(o.bias, r, d.type) : 0));
    }
  }) ? EXECUTION_FAILED : SUCCESS;
}
}
