"""Run a case in the libraries that TVM is compared with."""
