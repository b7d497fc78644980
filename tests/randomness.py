"""Stands in for the operating system's randomness, so that a test's keys and masks repeat.

Each thread has a stream of its own. Other processes, and OpenDP's noise, stay truly random.
"""

import hashlib
import os
import random
import threading
from collections import defaultdict
from itertools import count


def seed_secrets(*key):
    drawn, process = defaultdict(count), os.getpid()

    def urandom(size):
        if os.getpid() != process:
            return os.urandom(size)
        thread = threading.current_thread().name
        return hashlib.shake_256(repr((key, thread, next(drawn[thread]))).encode()).digest(size)

    random._urandom = urandom  # the source of the module `secrets`
