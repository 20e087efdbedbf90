from .offline import loopback_only

__all__ = ["loopback_only"]
