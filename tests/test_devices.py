import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_several_devices_agree_with_one(processes):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, str(Path(__file__).with_name("on_devices.py"))]
    arguments = [[]] if processes == 1 else [[str(port), str(i)] for i in range(processes)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    children = [
        subprocess.Popen(
            command + process_arguments, stdout=subprocess.PIPE, text=True, env=environment
        )
        for process_arguments in arguments
    ]
    try:
        assert all("agrees" in process.communicate(timeout=400)[0] for process in children)
    finally:
        for process in children:
            process.kill()
