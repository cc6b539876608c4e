"""The CPU plugin: its interface, its manifest, and the choice of an instruction set."""
