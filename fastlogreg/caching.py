"""A `cached_property` without a lock, as it is from Python 3.12 on.

Python 3.11 has one lock for all the instances of a class. Fits in different threads would wait for each
other's passes, and a child that was forked during one would wait for ever.
"""

import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            value = instance.__dict__[self.attrname] = self.func(instance)
            return value
