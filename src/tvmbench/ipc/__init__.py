"""Makes calls to objects in worker processes."""
