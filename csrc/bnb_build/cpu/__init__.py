"""Compiles the CPU plugin for any platform, from any platform, with Zig's C compiler."""
