import hostcall


@hostcall.function("int32(int32)")
def twice(i):
    return 2 * i
