"""A simulated GPU: stand-ins for NVIDIA's four libraries, below the real cuda-bindings.

`python -m tests.cuda.simulation ARGUMENTS` runs pytest on it. docs/cuda.md says what that shows.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = Path(__file__).with_name("simulated")
LIBRARIES = {
    "libcuda.so.1": ("-O1", "driver.cpp", "threads.cpp"),
    "libnvrtc.so.13": ("nvrtc.cpp",),
    "libcublasLt.so.13": ("-O2", "cublaslt.cpp"),
    "libcudnn.so.9": ("-O2", "cudnn.cpp"),
}
COMPILE = ("g++", "-std=c++17", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-ffp-contract=off")
# A misaligned vector, an index outside an array and signed overflow all stop the process.
CHECKS = (
    "-fsanitize=alignment,bounds,signed-integer-overflow",
    "-fsanitize-undefined-trap-on-error",
)


def why_no_simulation():
    if sys.platform != "linux" or not shutil.which("g++"):
        return "the simulated GPU needs Linux and g++"
    installed = {package.name.replace("_", "-") for package in metadata.distributions()}
    missing = {"cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime"} - installed
    return f"the simulated GPU needs {', '.join(sorted(missing))}" if missing else None


def header_folder(package, header):
    return next(file.locate().parent for file in metadata.files(package) if file.name == header)


def build():
    """The folder with the libraries. Its `kernels` holds the source of all that they compiled."""
    inputs = [Path(__file__), ROOT / "gerund/drivers/cuda/prelude.cuh", *sorted(SOURCES.iterdir())]
    digest = hashlib.sha256(bytes(ROOT) + b"".join(path.read_bytes() for path in inputs))
    folder = ROOT / "build" / "simulated-gpu" / digest.hexdigest()[:16]
    (folder / "kernels").mkdir(parents=True, exist_ok=True)
    for_kernels = [*COMPILE, *CHECKS, "-Og", "-w", "-fno-strict-aliasing", "-fno-gnu-unique"]
    for_kernels += ["-nostdlib", "-xc++", str(SOURCES / "kernel.h"), "-lm"]
    options = [
        f"-I{header_folder('nvidia-cuda-runtime', 'cuda.h')}",
        f"-I{header_folder('nvidia-cuda-nvrtc', 'nvrtc.h')}",
        f'-DFOLDER="{folder}"',
        f'-DCOMPILE="{shlex.join(for_kernels)}"',
        "-fopenmp-simd",
    ]
    for name, arguments in LIBRARIES.items():
        if not (folder / name).exists():
            partial = folder / f"{name}.{os.getpid()}"
            command = [*COMPILE, *options, *arguments, f"-Wl,-soname,{name}", "-o", partial]
            subprocess.run(command, cwd=SOURCES, check=True)
            partial.replace(folder / name)
    return folder


def environment(folder):
    """With this, a process and its children find the stand-ins first."""
    return os.environ | {
        "LD_LIBRARY_PATH": str(folder),
        "LD_PRELOAD": " ".join(LIBRARIES),
        "GERUND_CACHE_DIR": str(folder / "cache"),
    }


if __name__ == "__main__":
    command = [sys.executable, "-m", "pytest", "-m", "gpu and not models", *sys.argv[1:]]
    sys.exit(why_no_simulation() or subprocess.call(command, env=environment(build())))
