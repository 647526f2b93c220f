"""A second process: `python -m hostcall.postmortem.rerun`, with its socket as standard input."""

import os
import resource
import signal

from hostcall.system import import_order

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would have the handles
    import_order.put_own_packages_first()
    from hostcall.postmortem.rerun import plan, serving

    # It ends in time even if whoever started it has gone.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.alarm(plan.SECONDS + 1)
    try:
        serving.serve()
    finally:
        os._exit(0)
