"""A process in which a build of torch without CUDA believes in a device."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch

HERE = Path(__file__).parent


@contextmanager
def fake_cuda_worker(folder):
    """Yields a function from a case to the worker's answer. A small library is compiled into the folder."""
    home, library = Path(torch.__file__).parent, Path(folder, "device.so")
    compiling = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{home}/include", HERE / "device.cpp"]
    linking = [f"-L{home}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{home}/lib"]
    subprocess.run([*compiling, *linking, "-o", library], check=True)
    with subprocess.Popen(
        [sys.executable, "-m", "tests.support.fake_cuda.worker"],
        cwd=HERE.parents[2],
        env=os.environ | {"LD_PRELOAD": str(library)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as worker:

        def ask(**case):
            print(json.dumps(case), file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())

        yield ask
