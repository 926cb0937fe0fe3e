"""The errors that users see. Each kind has its own exit code."""

from __future__ import annotations


class MlccError(Exception):
    """A problem that the user can act on: a headline, then what was found, what is needed and what to try."""

    exit_code = 2

    def __init__(self, message: str, *, found: str = "", needed: str = "", hint: str = "") -> None:
        super().__init__(message)
        self.message, self.found, self.needed, self.hint = message, found, needed, hint

    def __str__(self) -> str:
        details = (("found:", self.found), ("needed:", self.needed), ("try:", self.hint))
        return "\n".join([self.message, *(f"  {label:8}{text}" for label, text in details if text)])


class InputError(MlccError, ValueError):
    """A flag, file or array that cannot be used."""


class ModelError(InputError):
    """A model that is malformed, or that asks for something unsupported."""


class ShapeError(ModelError):
    """Operands whose shapes or types do not fit their operator."""


class MemoryLimitError(InputError):
    """A model that cannot be fitted into `--memory`. It can into `least` bytes."""

    def __init__(self, budget: int, least: int) -> None:
        super().__init__(
            f"the model does not fit into --memory {budget}",
            needed=f"at least {least} bytes",
            hint=f"--memory {least}, or smaller sizes, a lower --precision or more --devices",
        )
        self.least = least


class PluginError(InputError):
    """A fault in a plugin, and not in mlcc or the model."""


class CheckError(MlccError):
    """A comparison that failed."""

    exit_code = 1


class ToolchainError(MlccError):
    """A compiler that is missing or that failed."""

    exit_code = 3


class DeviceError(MlccError, RuntimeError):
    """No GPU, the wrong GPU, or a failed launch."""

    exit_code = 3


class InternalError(MlccError):
    """A broken invariant: a fault in mlcc and not in its input."""

    exit_code = 3
