"""The catalogue. Each family is defined through the same public interface as a user's."""

import importlib
import pkgutil

from ..core.spec import register_catalogue
from ..distributions.family import Family

register_catalogue(
    value.spec
    for module in pkgutil.iter_modules(__path__)
    for value in vars(importlib.import_module(f".{module.name}", __name__)).values()
    if isinstance(value, Family)
)
