#pragma once
#include <cstdio>

__device__ void report(int n);
