"""Whether the `cuda` device works here. As a program, it fails with the reason if not."""

import functools
import sys


@functools.cache
def why_no_gpu():
    from gerund.drivers.contract import DriverOptions
    from gerund.drivers.cuda.resources import CudaResources
    from gerund.errors import Code, GerundError

    resources = None
    try:
        resources = CudaResources(0, DriverOptions())
        with resources.entered():
            assert resources.cublaslt and resources.cudnn
    except GerundError as error:
        if error.code != Code.UNSUPPORTED:
            raise
        return error.message
    finally:
        if resources:
            resources.close()
    return None


if __name__ == "__main__":
    sys.exit(why_no_gpu())
