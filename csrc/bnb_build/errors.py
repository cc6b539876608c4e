class BuildError(Exception):
    """A plugin cannot be built as asked. The message gives the cause and the fix."""
