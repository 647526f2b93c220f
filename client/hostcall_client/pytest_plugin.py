"""`pytest --hostcall`. Every pytest of the environment loads this, so the work is elsewhere."""

from __future__ import annotations

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("hostcall")
    group.addoption(
        "--hostcall",
        action="store_true",
        help="show each test's device output and errors, and fail it on a device error",
    )
    group.addoption(
        "--hostcall-check",
        action="store_true",
        help="also fail the session if nothing was instrumented, or something was not served",
    )
    group.addoption(
        "--hostcall-asserts",
        action="store_true",
        help="also compile asserts that would be left out",
    )


def pytest_configure(config: pytest.Config) -> None:
    for marker in (
        "limit_device_leaks(size=0): with --hostcall, fail if the test leaves more on the heap",
        "allow_device_errors: with --hostcall, show the test's device errors and let it pass",
    ):
        config.addinivalue_line("markers", marker)
    if any(map(config.getoption, ("hostcall", "hostcall_check", "hostcall_asserts"))):
        from hostcall_client.testing.pytest_reports import DeviceReports

        config.pluginmanager.register(DeviceReports(config), "hostcall-reports")
