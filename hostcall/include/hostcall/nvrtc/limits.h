#include "hostcall_libc.h"
