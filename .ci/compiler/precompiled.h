// What ./c++ precompiles.
#include <math.h>
