import os
import sys

import pytest

from foretype.kv.memory import HostMemory


@pytest.mark.skipif(sys.platform != "linux", reason="other systems use a temporary file")
def test_a_shareable_pool_stays_off_the_disk_with_any_build_of_python(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    memory = HostMemory(2, 4096, True)
    assert os.readlink(f"/proc/self/fd/{memory.descriptor}").startswith("/memfd:")
    assert not os.get_inheritable(memory.descriptor)
