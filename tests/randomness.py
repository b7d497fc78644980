"""Stands in for the operating system's randomness, so that a test's keys and masks repeat.

Each thread has a stream of its own. Other processes, and OpenDP's noise, stay truly random.
"""

import hashlib
import os
import random
import secrets
import threading
from collections import defaultdict
from functools import partial
from itertools import count
from types import SimpleNamespace

from cryptography.hazmat.primitives.asymmetric import ec

from hedgerow.crypto import keys


def seed_secrets(*key):
    drawn, process = defaultdict(count), os.getpid()

    def urandom(size):
        if os.getpid() != process:
            return os.urandom(size)
        thread = threading.current_thread().name
        return hashlib.shake_256(repr((key, thread, next(drawn[thread]))).encode()).digest(size)

    random._urandom = urandom  # the source of the module `secrets`
    # Signatures are in the transcript, whose hash goes into every mask and common key.
    keys.ec = SimpleNamespace(
        SECP256R1=ec.SECP256R1,
        ECDSA=partial(ec.ECDSA, deterministic_signing=True),
        generate_private_key=lambda curve: ec.derive_private_key(secrets.randbits(255) + 1, curve),
    )
