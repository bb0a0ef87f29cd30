"""In a process of its own, because the settings last for its life."""

import json
import platform
import subprocess
import sys

import pytest

PROGRAM = """
import json, psutil
from trainloop.models.memory import allocator

def megabytes_held_after_freeing():
    before = psutil.Process().memory_info().rss
    blocks = [bytearray(b"x") * 2**20 for _ in range(64)]
    last = blocks[-1]  # a block in use at the heap's top keeps all below it from being trimmed
    del blocks
    return (psutil.Process().memory_info().rss - before) / 2**20

bytearray(2**24)  # glibc now keeps blocks of up to this size in its heap, as it does after loading a model
allocator.return_freed_memory()
returned = megabytes_held_after_freeing()
allocator.keep_freed_memory()
kept = megabytes_held_after_freeing()
before = psutil.Process().memory_info().rss
allocator.release_memory()
released = (before - psutil.Process().memory_info().rss) / 2**20
print(json.dumps([returned, kept, released]))
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="they are glibc's settings")
def test_freed_memory_is_kept_until_it_is_released():
    returned, kept, released = json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM]))
    assert returned < 5 and kept > 55 and released > 55
