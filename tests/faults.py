"""Commands that meet a fault, each to be run in a process of its own."""

import os
import resource
import signal
import sys
import threading

from trl_cgao.cli import main


def killed(argv, folder, files, delay):
    """SIGKILL comes `delay` seconds after `files` files in `folder` were opened for writing."""
    opened = []

    def watch(event, arguments):
        if event == "open" and str(arguments[0]).startswith(folder) and "w" in str(arguments[1]):
            opened.append(arguments[0])
            if len(opened) == files:
                threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL]).start()

    sys.addaudithook(watch)
    main(argv)


def out_of_space(argv, file):
    """From the moment that `file` is opened, no file can grow past 100 bytes."""

    def watch(event, arguments):
        if event == "open" and str(arguments[0]).endswith(file):
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    sys.addaudithook(watch)
    main(argv)
