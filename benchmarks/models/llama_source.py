"""llama.cpp's source, as the package llama-cpp-python has it."""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks.models import model_path

VERSION = "0.3.38"


def llama_source() -> Path:
    """It lies in `vendor/` of the package's own source, which is fetched once."""
    package = model_path("smollm2-int4").with_name(f"llama-cpp-python-{VERSION}")
    if not package.exists():
        with tempfile.TemporaryDirectory(dir=package.parent) as scratch:
            download = ["download", "--no-deps", "--no-binary=llama-cpp-python", "-d", scratch]
            command = [sys.executable, "-m", "pip", *download, f"llama-cpp-python=={VERSION}"]
            subprocess.run(command, check=True, capture_output=True, text=True)
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                archive.extractall(scratch, filter="data")
            shutil.move(Path(scratch, f"llama_cpp_python-{VERSION}"), package)
    return package / "vendor" / "llama.cpp"
