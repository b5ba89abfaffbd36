"""Slow, obvious definitions of the operations. They import nothing from jaxkern, and are not in the wheel."""
