"""Whether the `cuda` device works here. As a program, it fails with the reason if not."""

import functools
import sys


@functools.cache
def why_no_gpu():
    from gerund.drivers.contract import DriverOptions
    from gerund.drivers.cuda.device import Device
    from gerund.errors import Code, GerundError

    device = None
    try:
        device = Device(0, DriverOptions())
        with device.entered():
            assert device.cublaslt and device.cudnn
    except GerundError as error:
        if error.code != Code.UNSUPPORTED:
            raise
        return error.message
    finally:
        if device:
            device.close()
    return None


if __name__ == "__main__":
    sys.exit(why_no_gpu())
