"""Extract each kernel's text from a module's CUDA source."""

import re

_DEFINITION = re.compile(
    r'^extern "C" __global__ void (?:__\w+__\([^)]*\) )*(\w+)\([^\n]*\{\n.*?^\}', re.M | re.S
)
_LAUNCH_BOUNDS = re.compile(r"__launch_bounds__\([^)]*\)")


class CudaSource:
    def __init__(self, text: str) -> None:
        self._kernels = {match[1]: match[0].splitlines() for match in _DEFINITION.finditer(text)}
        if "__global__" in text and not any("_kernel" in name for name in self._kernels):
            raise ValueError("the CUDA source has __global__ functions, but no recognized *_kernel")

    def get_kernel_code(self, name: str) -> list[str]:
        """Return the bodies of the device kernels that the host function `name` launches."""
        pattern = re.compile(rf"{re.escape(name)}_kernel(_\d+)?")
        kernels = (lines for key, lines in sorted(self._kernels.items()) if pattern.fullmatch(key))
        return [
            line.strip()
            for header, *body, _ in kernels
            for line in (f"kernel{''.join(_LAUNCH_BOUNDS.findall(header))}:", *body)
        ]
