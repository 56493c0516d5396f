"""The one error that is the user's to fix."""


class InputError(ValueError):
    """A mistake in the call or the input. Its message names the file, the cause and the cure.

    The command line prints it without a traceback and exits with status 2.
    """
