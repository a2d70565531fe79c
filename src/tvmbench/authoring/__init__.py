"""Generates and updates case files: `import`, `reduce`, `fuzz` and `check --update`."""
