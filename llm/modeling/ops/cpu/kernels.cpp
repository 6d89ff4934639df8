// The CPU's kernels, as one library. Each function takes an array of matrices and a number of
// threads, and returns 1 if it ran out of memory.
#include "attention.h"
#include "decoding.h"
#include "matmul.h"
#include "rowwise.h"
