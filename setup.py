"""Builds the C kernel. It is optional: without a compiler the NumPy backend does the work."""

from glob import glob

from setuptools import Extension, setup

# These come after the user's CFLAGS, and undo any -ffast-math or -Ofast there. The kernel needs IEEE
# arithmetic, and linking with those flags would make the whole process flush tiny numbers to zero.
IEEE = ["-O3", "-fno-fast-math", "-fno-unsafe-math-optimizations"]
FAST = ["-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-fopenmp-simd", "-fvisibility=hidden"]

setup(
    ext_modules=[
        Extension(
            "fvcli.backends._kernel",
            sources=sorted(glob("fvcli/backends/*.c")),
            depends=sorted(glob("fvcli/backends/*.h")),
            extra_compile_args=IEEE + FAST,
            extra_link_args=IEEE,
            optional=True,
        )
    ]
)
