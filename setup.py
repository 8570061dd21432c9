"""Builds the C kernel. It is optional: without a compiler the NumPy backend does the work."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "fvcli.backends._kernel",
            sources=["fvcli/backends/kernel.c"],
            depends=["fvcli/backends/kernel_loops.h"],
            extra_compile_args=["-O3", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp-simd"],
            optional=True,
        )
    ]
)
