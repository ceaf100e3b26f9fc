"""Settings, and the exact model, data and plugins that they select."""

lazy from .pins import load_live_model
lazy from .schema import Profile, Run

__all__ = ["Profile", "Run", "load_live_model"]
