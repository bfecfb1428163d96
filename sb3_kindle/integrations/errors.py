"""Errors that the ``sb3-kindle`` command reports without a traceback. This module needs no optional package."""


class ConfigError(ValueError):
    """A config file or one of its settings is not valid. The message gives the cause and the fix."""


class ConfigNotFoundError(ConfigError, FileNotFoundError):
    """``--conf-file`` names no file."""
