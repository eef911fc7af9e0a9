"""Tests for converters, on the simulator or the GPU."""

from typing import TYPE_CHECKING

from poros_py._lazy import lazy_attributes

if TYPE_CHECKING:
    from poros_py.testing.checking import assert_matches, check
    from poros_py.testing.converter_checks import check_converter
    from poros_py.testing.ir import ir_for
    from poros_py.testing.opinfo_checks import check_opinfo
else:
    # pytest loads the plugin in every project, most of which should not wait for torch.
    __getattr__ = lazy_attributes(
        __name__,
        {
            "assert_matches": "poros_py.testing.checking",
            "check": "poros_py.testing.checking",
            "check_converter": "poros_py.testing.converter_checks",
            "check_opinfo": "poros_py.testing.opinfo_checks",
            "ir_for": "poros_py.testing.ir",
        },
    )

__all__ = ["assert_matches", "check", "check_converter", "check_opinfo", "ir_for"]
