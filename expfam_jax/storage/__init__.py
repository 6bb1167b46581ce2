"""`save` and `load`. docs/file-format.md specifies the format, which later releases must read."""
