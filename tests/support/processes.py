"""Helpers that wait for what other processes do."""

import time

import psutil


def is_gone(pid):
    """Return whether the process has ended, or does within five seconds."""
    for _ in range(100):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def eventually(condition):
    """Return whether the condition becomes true within 30 seconds."""
    for _ in range(600):
        if condition():
            return True
        time.sleep(0.05)
    return False
