"""The data model that the harness and the workers share. It does not import TVM or Pydantic.

The classes in `result`, `change`, `peer_times` and `saved` are stored as JSON. A field's key is
the `alias` in its metadata, or else its name. `tests/storage/golden` fixes those keys, so a stored
field that is renamed needs an alias.
"""
