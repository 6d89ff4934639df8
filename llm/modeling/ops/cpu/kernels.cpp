// The CPU's kernels, as one library. Each function takes an array of matrices and a number of
// threads, and returns a `Status`.
#include "attention.h"
#include "decoding.h"
#include "matmul.h"
#include "rowwise.h"
