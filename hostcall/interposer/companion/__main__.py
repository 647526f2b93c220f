"""The companion's process: `python -m hostcall.interposer.companion PID`."""

import gc
import sys

from hostcall.system import import_order

if __name__ == "__main__":
    gc.set_threshold(50_000)  # none during the imports that the program waits for
    import_order.put_own_packages_first()
    from hostcall.interposer.companion import serving

    serving.main(int(sys.argv[1]))
