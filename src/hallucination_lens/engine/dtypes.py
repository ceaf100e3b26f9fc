"""The accepted values of `dtype`. Profiles validate them without importing torch."""

from typing import Literal, get_args

type DtypeName = Literal["auto", "float32", "bfloat16", "float16"]
DTYPE_NAMES: tuple[str, ...] = get_args(DtypeName.__value__)
