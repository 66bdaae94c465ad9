"""The kernels of the CPU and the GPU. Every module here is imported, and registers the kernels that it launches.

Start with clip: clip.c is for the CPU, clip.cu for the GPU, and clip.h has their argument struct and scalar code.
clip.py fills that struct in, with a class of the same name, and plans each device's launches.
"""

from minigrad.core import DEVICES
from minigrad.devices.common import import_all
from minigrad.devices.kernels.parts import BUILT_IN_KERNELS

import_all(__name__)
BUILT_IN_KERNELS.update(x for device in DEVICES.values() for listed in device.kernels.values() for x in listed)
