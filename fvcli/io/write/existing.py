"""Going: nothing consults these."""

from typing import Any

Existing = Any
Shape = Any
