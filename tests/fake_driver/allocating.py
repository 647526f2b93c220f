"""Pieces of programs that allocate on the fake driver, and finding their rows in a report."""

MI = 1 << 20
START = """context = start()
size = ctypes.c_size_t
def malloc(count):
    return get("cuMemAlloc_v2", size(count))
"""
FILL = """
block = ctypes.c_void_p()
kernel, _ = kernels()
library("libcublas.so.13").take(size(4 << 20))
while not driver.cuMemAlloc_v2(ctypes.byref(block), size(100 << 20)):  # fills
    pass
"""


def lines(rows, script):
    """Each row by the comment on the line of the script that it is under."""
    texts = script.read_text().splitlines()
    return {texts[row.line - 1].partition("# ")[2]: row for row in rows}
