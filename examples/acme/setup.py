from setuptools import Extension, setup

# A plain shared library: setuptools only compiles it and puts it in the package.
setup(ext_modules=[Extension("acme_backend._libacme", ["csrc/acme.c"], depends=["csrc/acme.h"], libraries=["m"])])
