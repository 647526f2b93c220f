extern "C" const char hostcall_functions[] = "twice: int32(int32)";

extern "C" int twice(int i) { return 2 * i; }
