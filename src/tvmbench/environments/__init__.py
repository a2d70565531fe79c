"""Provides a working TVM for a release, a wheel, a build or a commit."""
