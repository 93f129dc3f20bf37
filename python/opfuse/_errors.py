class Error(Exception):
    """Any failure of opfuse."""


class InvalidInputError(Error, ValueError):
    """A model, a plan file, an option or a tensor is wrong."""


class UnsupportedError(Error):
    """It is valid, but opfuse cannot run it."""


class DeviceError(Error):
    """The GPU or one of CUDA's libraries failed or is missing, or memory ran out."""


class NoGpuWarning(UserWarning):
    """The device is "auto" and no GPU can be used, so the slow reference CPU runs the model."""


class UnmeasuredRangesWarning(UserWarning):
    """A file was converted without samples, so its values may overflow."""


class PlanRebuiltWarning(UserWarning):
    """A plan file did not serve as it was, so kernels were compiled or tuned again."""


# By opfuse_code.
BY_CODE = {1: InvalidInputError, 2: UnsupportedError, 3: DeviceError, 4: Error}
