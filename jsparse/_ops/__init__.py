"""The public ops: each checks its arguments and then binds a primitive."""
