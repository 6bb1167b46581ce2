"""The subclasses that `load` returns for results that would otherwise hold their training rows."""
