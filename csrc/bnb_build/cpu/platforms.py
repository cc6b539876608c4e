"""The platforms that the CPU plugin is built for."""

from typing import NamedTuple


class Platform(NamedTuple):
    """`system` is as in `sys.platform`, `target` is Zig's name, and `tag` is the wheel's."""

    system: str
    architecture: str
    target: str
    tag: str


# The library needs no C library, so one wheel serves every Linux.
PLATFORMS = {
    "linux-x86_64": Platform("linux", "x86_64", "x86_64-linux-none", "manylinux2014_x86_64.musllinux_1_1_x86_64"),
    "linux-arm64": Platform("linux", "aarch64", "aarch64-linux-none", "manylinux2014_aarch64.musllinux_1_1_aarch64"),
    "windows-x86_64": Platform("win32", "x86_64", "x86_64-windows-gnu", "win_amd64"),
    "windows-arm64": Platform("win32", "aarch64", "aarch64-windows-gnu", "win_arm64"),
    "macos-x86_64": Platform("darwin", "x86_64", "x86_64-macos.11.0", "macosx_11_0_x86_64"),
    "macos-arm64": Platform("darwin", "aarch64", "aarch64-macos.11.0", "macosx_11_0_arm64"),
}

if __name__ == "__main__":
    print(*PLATFORMS)
