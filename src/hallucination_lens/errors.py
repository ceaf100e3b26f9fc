"""Exception types."""


class LensError(Exception):
    """Invalid input or a failed operation. The message states the cause and the remedy."""


class NotApplicable(LensError):
    """A chapter needs an input that the profile does not have."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]  # a notebook then shows the message alone
